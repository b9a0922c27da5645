"""The report's style sheet."""

STYLE = """
:root {
  color-scheme: light dark;
  --page: #f7f6f3; --card: #fff; --ink: #1d1f24; --soft: #626873; --rule: #e4e2dc;
  --c0: #d2491f; --c1: #2767c5; --c2: #0d8a6a; --c3: #8a4fc7;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #131519; --card: #1c1f25; --ink: #e9e8e4; --soft: #9aa1ad; --rule: #2e323b;
    --c0: #ff8a5c; --c1: #6fa9ff; --c2: #41cfa6; --c3: #c49bf5;
  }
}
* { box-sizing: border-box; }
body {
  max-width: 1140px; margin: 0 auto; padding: 40px 20px 64px; background: var(--page); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; font-variant-numeric: tabular-nums; overflow-wrap: anywhere;
}
h1 { margin: 0; font-size: 32px; line-height: 1.2; letter-spacing: -0.02em; }
h2 { margin: 40px 0 12px; font-size: 19px; }
h3 { margin: 0; font-size: 14px; }
small, .note, figcaption, dt { color: var(--soft); font-weight: 400; }
h3, b { color: var(--ink); font-weight: 600; }
code, pre, li { font: 12.5px/1.6 ui-monospace, monospace; }
figure, pre, dl, dd, ul { margin: 0; }
.config { columns: 300px; column-gap: 32px; }
pre { padding-bottom: 10px; white-space: pre-wrap; break-inside: avoid; }
pre::first-line { color: var(--c0); font-weight: 600; }
ul { padding: 0; list-style: none; }
li + li { margin-top: 6px; padding-top: 6px; border-top: 1px solid var(--rule); }
.note { margin: 6px 0 12px; font-size: 14px; }
.card { padding: 16px 18px; background: var(--card); border: 1px solid var(--rule); border-radius: 10px; }
.tiles, .wide, .narrow { display: grid; gap: 14px; margin-top: 14px; }
.wide > :has(video) { grid-column: 1 / -1; }
.tiles { grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)); }
.tiles dt { font-size: 13px; }
.tiles dd { font-size: 25px; font-weight: 600; }
.wide { grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)); }
.narrow { grid-template-columns: repeat(auto-fill, minmax(min(290px, 100%), 1fr)); }
.c0 { color: var(--c0); } .c1 { color: var(--c1); } .c2 { color: var(--c2); } .c3 { color: var(--c3); }
.chart { display: flex; flex-direction: column; justify-content: space-between; gap: 8px; }
.chart figcaption { display: flex; flex-wrap: wrap; align-items: baseline; gap: 2px 14px; font-size: 13px; }
.chart h3 { flex: auto; }
.wide .chart h3 { flex-basis: 100%; font-size: 16px; }
.chart i { display: inline-block; width: 9px; height: 9px; margin-right: 6px; border-radius: 50%; border: 4.5px solid; }
line { stroke: var(--rule); }
text { fill: var(--soft); font-size: 11px; }
polyline { fill: none; stroke: currentColor; stroke-width: 1.7; stroke-linejoin: round; }
polygon { fill: currentColor; opacity: 0.2; }
circle, rect { fill: currentColor; }
.bars { display: grid; grid-template-columns: fit-content(30%) 1fr auto; align-items: center; gap: 5px 16px; }
.bars svg { width: 100%; height: 12px; background: var(--page); border-radius: 3px; }
.bars b { text-align: right; }
.samples { display: grid; grid-template-columns: repeat(auto-fill, minmax(220px, 1fr)); gap: 14px; margin-top: 10px; }
.samples .picture { grid-column: 1 / -1; }
.samples figcaption { margin-top: 6px; font-size: 13px; }
.samples code { display: block; font-size: 11.5px; }
img, video { display: block; border-radius: 4px; }
img { min-width: min(640px, 100%); max-width: 100%; max-height: 720px; object-fit: contain; object-position: left; }
video { width: 100%; }
"""
