"""Two reference pages are written from the code (`python tests/test_manual.py`), and the manual's commands are run."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from numeric_keys import key_reference, shown

from halation.cli import app

ROOT = Path(__file__).parents[1]
_SHOWN = r"^(?:#   |\$ )?(?:PYTHONPATH=examples )?(?:halation|python -m(?= hidden_goal| meta_world)) (.*)"


def command_reference():
    lines = [
        "# Commands",
        "",
        "`halation` and `python -m halation` are the same program. A mistake in the input gives exit status 2 and a",
        "message on standard error. With `--json`, standard output is JSON alone.",
        "`halation --version` prints the release.",
    ]
    for name, command in typer.main.get_command(app).commands.items():
        lines += [
            "",
            f"## `halation {name}`",
            "",
            " ".join(command.help.split()),
            "",
            "| | Default | At most | |",
            "|---|---|---|---|",
        ]
        for option in command.params:
            is_flag = option.opts[0].startswith("-")
            names = " / ".join(option.opts + option.secondary_opts) if is_flag else option.name.upper()
            default = "required" if option.required else "" if option.default is None else f"`{option.default}`"
            most = shown(option.max) if getattr(option, "max", None) else ""
            lines.append(f"| `{names}` | {default} | {most} | {option.help or ''} |")
    return "\n".join(lines) + "\n"


def test_the_command_reference_is_that_of_the_code():
    assert (ROOT / "docs/commands.md").read_text() == command_reference()


def test_the_page_of_limits_is_that_of_the_code():
    assert (ROOT / "docs/limits.md").read_text() == key_reference()


def shown_commands(page):
    text = re.sub(r"\\\n\s*", "", page.read_text())
    return [shlex.split(line, comments=True) for line in re.findall(_SHOWN, text, re.MULTILINE)]


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*.*"))]
    if shown_commands(page)
]


def shrunk(name, first=None, *others):
    """What is added to a command, so that it takes a moment."""
    if name == "train" or (name == "plan" and "--devices" not in others):
        is_dit = "kind: dit" in Path(first).read_text()
        sizes = ["model.depth=1", "model.hidden_size=32", "model.num_heads=2"] if is_dit else ["data.frames=5"]
        is_policy = "actions_only" in Path(first).read_text()
        if "causal:" in Path(first).read_text():
            sizes = ["data.frames=29", "parallel.sequence_parallel_size=1"]
        return [
            *([] if is_policy else [*sizes, "data.windows=1"]),
            "data.size=32x32",
            "data.global_batch_size=8",
            "trainer.max_iter=2",
            "trainer.compile=false",
            "trainer.grad_accum_iter=1",
            "data.num_workers=0",
        ]
    return {
        "fit-tokenizer": ["--steps", 1, "--width", 4, "--batch-size", 2, "--frames", 5],
        "init": ["--size", "32x32", "--frames", 5],
        "encode": ["--size", "32x32"],
        "sample": ["--num-steps", 2],
        "eval": ["--num-steps", 2, "--num", 4],
    }.get(name, []) + ["--episodes", 1, "--max-steps", 3] * ("--env" in others)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory, clips, wan_variant):
    """A working directory with a small folder under each name that the manual uses, Hugging Face ids included."""
    from builders import write_class_folders
    from models.mot.pipelines import write_cosmos3_pipeline
    from transformers import Dinov2Config, Dinov2Model

    from halation.models.wan.variants import VARIANTS

    root = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "examples", root / "examples")
    shutil.copytree(clips, root / "data/clips")
    (root / "data/long-clips").mkdir()
    for name in ("long.mp4", "long.txt"):
        shutil.copy(clips / name, root / "data/long-clips")
    (root / "data/prompts.txt").write_text("A fox\nA hen")
    for picture in ("data/frame.png", "first.png"):
        shutil.copy(clips / "still.png", root / picture)
    for folder in ("data/pictures", "usr/share/datasets/fashion-mnist"):
        write_class_folders(root / folder, "0123456789", each=2)
    for name in ("wan21-t2v-1.3b", "wan21-i2v-480p", "wan22-ti2v-5b", "wan22-t2v-a14b"):
        shutil.copytree(wan_variant(name), root / VARIANTS[name].repository)
    write_cosmos3_pipeline(root / "nvidia/Cosmos3-Nano")
    features = Dinov2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    Dinov2Model(features).save_pretrained(root / "facebook/dinov2-small")
    fashion = root / "examples/fashion_mnist.yaml"
    fashion.write_text(fashion.read_text().replace("/usr/", "usr/"))
    return root


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_that_a_page_shows_work(page, stand_ins, shared, tmp_path, monkeypatch):
    from builders import invoke

    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    Path("data/droid").symlink_to(shared / "data/droid")
    # A page may take its run from an example.
    example = {"export.md": "wan21_1.3b_lora.yaml", "evaluation.md": "fashion_mnist.yaml"}.get(page.name)
    for command in (shown_commands(ROOT / "examples" / example) if example else []) + shown_commands(page):
        words = [re.sub(r"(^|=)/(data|usr)/", r"\1\2/", word) for word in command]
        if words[0] in ("hidden_goal", "meta_world"):
            recorder = [sys.executable, "-m", *words, "--episodes", "1"]
            subprocess.run(recorder, env=os.environ | {"PYTHONPATH": "examples"}, check=True)
        elif words[0] != "serve":  # It never ends, and has tests of its own.
            assert invoke(*words, *shrunk(*words))


if __name__ == "__main__":
    (ROOT / "docs/commands.md").write_text(command_reference())
    (ROOT / "docs/limits.md").write_text(key_reference())
