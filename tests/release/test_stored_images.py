"""`images-1/cache` is what `sandloop images build tasks` left, without what it makes anew. Its files never change."""

from tests.support.stored import copy_stored

CACHE = ("--images.cache_dir", "cache")


def test_a_stored_image_is_listed_and_used_without_a_build(base_tar, sandloop, tmp_path):
    copy_stored("images-1", tmp_path)
    listing = sandloop.json("images", "list", "tasks", *CACHE)
    assert [image["label"] for image in listing["images"]] == ["copies"]
    (failure,) = listing["failed"]
    assert failure["label"] == "broken" and "COPY missing /missing" in failure["why"]

    built = sandloop.json("images", "build", "tasks", "--task", "copies", *CACHE)
    assert (built["ready"], built["built"]) == (1, 0)
    assert {path.read_text() for path in tmp_path.glob("cache/unpacked/**/app/greeting")} == {"hi\n"}
