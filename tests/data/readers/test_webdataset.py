import gzip
import io
import tarfile
from pathlib import Path

import pytest

from halation import HalationError


def shard(members, links=()):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
        for name, kind in links:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, "a.txt"
            archive.addfile(member)
    return content.getvalue()


def media(listing):
    sources = [record.source for record in listing.records]
    return [Path(source.path).read_bytes()[source.offset :][: source.length] for source in sources]


def test_members_are_grouped_and_read_in_place(write, read):
    long = "v1.0/" + "é" * 120
    first = {f"{long}.jpg": b"A", "b.json": b'{"caption": "two", "label": 3}', f"{long}.txt": b"one", "b.MP4": b"BB"}
    second = {"c.mask.png": b"M", "c.jpg": b"CCC", "c.cls": b"1\n", "c.txt": b"three", "c.json": b'{"text": "x"}'}
    write({"0.tar": shard(first), "1.tar": shard({**second, "._c.jpg": b"", "d.txt": b""})}, "0.parquet", "preview.png")
    seen = read()
    assert media(seen.listing) == [b"A", b"BB", b"CCC"]
    assert (seen.captions, seen.labels) == ([("one",), ("two",), ("three",)], [None, "3", "1"])
    assert seen.listing.class_names == ["0", "1", "2", "3"]
    seen.skips("0.parquet", "preview.png", "1.tar/c.mask.png is not used", "1.tar/d.txt belongs to no picture")
    assert read("1.tar").names == ["1.tar/c.jpg"]


def test_links_and_odd_names_touch_no_file(write, read, tmp_path):
    members = {"../up.jpg": b"U", f"{tmp_path}/absolute.jpg": b"A", "./dot.jpg": b"D"}
    write({"set/0.tar": shard(members, [("soft.jpg", tarfile.SYMTYPE), ("dot.txt", tarfile.LNKTYPE)])})
    seen = read("set")
    assert (media(seen.listing), seen.captions) == ([b"U", b"A", b"D"], [()] * 3)
    seen.skips("set/0.tar/soft.jpg is a link", "set/0.tar/dot.txt is a link")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["0.tar", "set"]


@pytest.mark.parametrize("end", [2560, 2562, 3072, 3100, 3586, 4096])
def test_a_cut_off_shard_is_reported_wherever_it_ends(write, read, end):
    write({"0.tar": shard({"a.jpg": b"A", "a.txt": b"one", "b.jpg": b"BBBB", "b.txt": b"second"})[:end]})
    seen = read()
    assert seen.captions == [("one",)]
    seen.skips("0.tar is cut off or damaged")


def test_bad_annotations_and_bad_shards_are_skipped(write, read):
    members = {"a.jpg": b"", "a.json": b"{", "b.jpg": b"", "b.txt": b"x" * 2_000_000}
    write({"0.tar": shard({**members, "c.jpg": b"", "c.json": b'{"alt": "x"}'}), "1.tar": "<html>"})
    seen = read()
    assert seen.names == ["0.tar/c.jpg"]
    seen.skips("0.tar/a.jpg its a.json is not valid JSON", "0.tar/b.jpg its b.txt is 1 MiB", "1.tar is not a tar")
    assert "(alt)" in seen.notices[0]


@pytest.mark.parametrize("name", ["0.tar.gz", "0.tgz", "0.tar"])
def test_compressed_shards_are_refused(write, read, name):
    write({name: gzip.compress(shard({"a.jpg": b"A"}))})
    for path in ("", name):
        with pytest.raises(HalationError, match=f"{name} is compressed.*gunzip"):
            read(path)


def test_only_a_text_named_as_a_caption_is_one(write, read):
    texts = {"a.prompt.txt": b"no", "a.TXT": b"one", "b.caption.txt": b"two", "b.url.txt": b"no", "c.url.txt": b"no"}
    write({"0.tar": shard({"a.png": b"", "b.png": b"", "c.png": b"", **texts})})
    seen = read()
    assert seen.captions == [("one",), ("two",), ()]
    seen.skips("0.tar/a.prompt.txt is not used", "0.tar/b.url.txt is not used", "0.tar/c.url.txt is not used")


@pytest.mark.parametrize("odd", [{"a.json": b"[{}]"}, {"a.json": b'{"label": [1]}'}, {"a.cls": b"\0"}])
def test_a_captioned_sample_outlives_its_other_annotations(write, read, odd):
    write({"0.tar": shard({"a.png": b"", "a.txt": b"one", **odd})})
    seen = read()
    assert (seen.captions, seen.labels, seen.skipped) == ([("one",)], [None], [])
    assert next(iter(odd)) in seen.notices[0]
