import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from media.samples import ramp, write_video


@pytest.fixture(scope="session")
def robot(tmp_path_factory):
    """Two episodes of 12 frames in one file. Frame k of the file has grey level 10 k, and the action (1000 + k, 7)."""
    root = tmp_path_factory.mktemp("robot")
    (root / "meta/episodes").mkdir(parents=True)
    write_video(root / "top.mp4", ramp(24), rate=10)
    info = {"codebase_version": "v3.0", "fps": 10, "features": {"top": {"dtype": "video"}}}
    (root / "meta/info.json").write_text(
        json.dumps(info | {"data_path": "rows.parquet", "video_path": "{video_key}.mp4"})
    )
    episodes = [
        {"episode_index": n, "length": 12, "tasks": ["Push"], "videos/top/from_timestamp": 1.2 * n} for n in (0, 1)
    ]
    rows = [{"episode_index": k // 12, "frame_index": k % 12, "action": [1000.0 + k, 7.0]} for k in range(24)]
    pq.write_table(pa.Table.from_pylist(episodes), root / "meta/episodes/file-000.parquet")
    pq.write_table(pa.Table.from_pylist(rows), root / "rows.parquet")
    return root
