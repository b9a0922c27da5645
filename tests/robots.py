"""A robot arm's dataset in which every picture and row tells which frame of the file it is."""

import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from media.samples import write_video

LENGTHS, STARTS = [10, 6, 8], [0, 10, 16]
STATE = "observation.state"
POLICY = [
    "data.size=16x16",
    "data.frames=5",
    "data.robot.cameras=[top, wrist]",
    f"data.robot.state=[{STATE}]",
    "data.robot.relative=[action.x]",
    "model.tasks={actions_only: 1}",
]


def roll(frame):
    """It passes pi in every episode, and is then recorded as just above minus pi."""
    return (math.pi - 0.25 + 0.1 * (frame - max(x for x in STARTS if x <= frame)) + math.pi) % math.tau - math.pi


def state(frame):
    return [3.0, roll(frame), 100.0 + frame]


def action(frame):
    return [100.0 + frame + frame % 3, 7.0, roll(frame)]


def observation(frame=2):
    top, wrist = np.full((32, 64, 3), 10 * frame, np.uint8), np.full((32, 32, 3), 250 - 10 * frame, np.uint8)
    return {"top": top, "wrist": wrist, STATE: np.float32(state(frame)), "task": "Push"}


def write_arm(root, tasks=("Push", "Push", "Push")):
    """The wrist's video has three frames before the first episode."""
    (root / "meta/episodes").mkdir(parents=True)
    frames = range(sum(LENGTHS))
    write_video(root / "top.mp4", [observation(k)["top"] for k in frames], rate=10)
    write_video(root / "wrist.mp4", [observation(k)["wrist"] for k in [23, 23, 23, *frames]], rate=10)
    features = {name: {"dtype": "video"} for name in ("top", "wrist")}
    features |= {STATE: {"names": ["tool", "roll", "x"]}, "action": {"names": ["x", "grip", "roll"]}}
    info = {"codebase_version": "v3.0", "fps": 10, "data_path": "rows.parquet", "video_path": "{video_key}.mp4"}
    (root / "meta/info.json").write_text(json.dumps(info | {"features": features}))
    episodes, rows = [], []
    for number, (start, length, task) in enumerate(zip(STARTS, LENGTHS, tasks, strict=True)):
        times = {"videos/top/from_timestamp": start / 10, "videos/wrist/from_timestamp": (start + 3) / 10}
        episodes.append({"episode_index": number, "length": length, "tasks": [task]} | times)
        rows += [
            {"episode_index": number, "frame_index": k - start, "action": action(k), STATE: state(k)}
            for k in range(start, start + length)
        ]
    pq.write_table(pa.Table.from_pylist(episodes), root / "meta/episodes/file-000.parquet")
    pq.write_table(pa.Table.from_pylist(rows), root / "rows.parquet")
    return root


def shown(clip):
    """Return the frame numbers that each camera shows in uint8 [T,H,W,3]."""
    top, wrist = (half.mean((1, 2, 3)) for half in np.split(np.asarray(clip, float), 2, axis=2))
    return np.rint(top / 10).astype(int).tolist(), np.rint((250 - wrist) / 10).astype(int).tolist()
