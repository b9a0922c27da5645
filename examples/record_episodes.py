"""Record a demonstrator in a Gymnasium environment as a dataset in LeRobot's layout, version 2.1."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from halation.media import write_mp4

DATA = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
VIDEO = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
EPISODES_IN_A_FOLDER = 1000


def demonstrate(env, expert, seed):
    """Return an episode's rows, each an observation with the action that followed it, and whether it succeeded."""
    (observation, info), rows, is_over = env.reset(seed=seed), [], False
    while not (is_over or info.get("is_success")):
        rows.append(observation | {"action": expert(env)})
        observation, _, terminated, truncated, info = env.step(rows[-1]["action"])
        is_over = terminated or truncated
    return rows, bool(info["is_success"])


def record(env, expert, root: Path, episodes: int, task: str, fps: float) -> int:
    """Run the seeds from 0 up to `episodes`. Write the episodes that succeed, and return how many did."""
    if (root / "meta").exists():
        raise SystemExit(f"{root} holds a dataset already; remove it, or name another folder.")
    entries, frames = [], 0
    for rows, has_succeeded in (demonstrate(env, expert, seed) for seed in range(episodes)):
        if has_succeeded:
            columns = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
            write_episode(root, len(entries), frames, columns, fps)
            entries.append({"episode_index": len(entries), "tasks": [task], "length": len(rows)})
            frames += len(rows)
    if not entries:
        raise SystemExit("The demonstrator succeeded in no episode.")
    features = {
        name: {"dtype": "video" if x.ndim == 4 else "float32", "shape": x.shape[1:], "names": None}
        for name, x in columns.items()
    }
    info = {"codebase_version": "v2.1", "fps": fps, "total_episodes": len(entries), "total_frames": frames}
    paths = {"chunks_size": EPISODES_IN_A_FOLDER, "data_path": DATA, "video_path": VIDEO}
    (root / "meta").mkdir()
    (root / "meta/episodes.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": task}) + "\n")
    (root / "meta/info.json").write_text(json.dumps(info | paths | {"features": features}, indent=1))
    return len(entries)


def write_episode(root, number, first_row, columns, fps):
    place = {"episode_chunk": number // EPISODES_IN_A_FOLDER, "episode_index": number}
    steps = np.arange(len(columns["action"]))
    table = {"episode_index": np.full_like(steps, number), "frame_index": steps, "index": first_row + steps}
    table |= {"timestamp": (steps / fps).astype(np.float32), "task_index": np.zeros_like(steps)}
    for name, values in columns.items():
        if values.ndim == 4:
            write_mp4(root / VIDEO.format(video_key=name, **place), values, fps)
        else:
            table[name] = list(values.astype(np.float32))
    (path := root / DATA.format(**place)).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), path)
