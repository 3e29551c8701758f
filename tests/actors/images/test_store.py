"""The image store, with the real buildah and skopeo."""

import asyncio
import contextlib
import socket
import subprocess
import tarfile
from dataclasses import replace

import pytest

from sandloop.actors.errors import BadInputError, CreateFailedError, TaskBrokenError
from sandloop.actors.images.context import write_context
from sandloop.actors.images.peers import Peer, read_layer
from sandloop.actors.images.settings import ImageSettings
from sandloop.actors.images.sources import context_hash, substituted
from sandloop.actors.images.store import ImageStore
from sandloop.actors.process import reserved_port
from sandloop.actors.records import Build, File
from tests.support.images import build_of, real_registry
from tests.support.processes import eventually, running, unique_sleep
from tests.support.services.image import layer

STAMP = "FROM debian\nRUN head -c 16 /dev/urandom | base64 > /stamp\n"


class Node(ImageStore):
    def __init__(self, folder, **settings):
        self.started = []
        super().__init__(ImageSettings(cache_dir=str(folder), **settings), self._note)

    def _note(self, event, **fields):
        if event == "image_started":
            self.started.append(fields["how"])

    async def read(self, source, path):
        async with self.holding(source, "task") as image:
            for one in reversed(image.layers):
                with tarfile.open(one.file) as archive, contextlib.suppress(KeyError):
                    return archive.extractfile(path).read().decode()
        raise FileNotFoundError(path)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def node(cache, base_tar):
    return Node(cache, substitute={"*": str(base_tar)})


async def test_a_dockerfile_is_built_with_all_that_a_real_builder_reads(node):
    dockerfile = (
        "ARG BASE=ubuntu:24.04\nFROM python:3.12 AS first\nCOPY . /given/\nRUN echo /given/* > /made\n"
        'FROM ${BASE}\nSHELL ["/bin/bash", "-c"]\nCOPY --from=first /made /made\nRUN [[ -s /made ]]\n'
        'ENV WORDS="a b"\nWORKDIR /srv\nUSER 1000\n'
    )
    build = build_of(dockerfile, kept="", hidden="", **{".dockerignore": "hidden\nDockerfile\n"})
    assert await node.read(build, "made") == "/given/kept\n"
    async with node.holding(build, "task") as image:
        assert (image.variables["WORDS"], image.workdir, image.user) == ("a b", "/srv", "1000")
    assert node.started.count("build") == 1


async def test_images_share_the_layers_of_the_steps_that_they_share(base_tar, tmp_path):
    node = Node(tmp_path, substitute={"*": str(base_tar)})
    builds = [build_of(f"{STAMP}COPY own /own\n", own=text) for text in ("one", "two")]
    first, second = await asyncio.gather(*(node.fetch(build, "task") for build in builds))
    assert list(first.layer_sizes)[:2] == list(second.layer_sizes)[:2]
    assert [await node.read(build, "own") for build in builds] == ["one", "two"]


async def test_a_failed_step_is_the_tasks_fault_and_its_log_is_kept(node):
    # All on one stream, since the builder keeps no order between two.
    build = build_of("FROM debian\nRUN seq 100 >&2; echo no such $((6 * 7)) >&2; exit 3\n")
    for _ in range(2):
        with pytest.raises(TaskBrokenError, match=r"(?s)does not build.*no such 42.*exit status 3"):
            await node.fetch(build, "task")
    assert node.started.count("build") == 1
    assert "\n1\n2\n" in node.cache.log(await node.key_of(build)).read_text()


async def test_a_build_ends_with_all_its_processes_at_its_timeout_or_when_it_is_stopped(node):
    with pytest.raises(TaskBrokenError, match="longer than 3 s"):
        await node.fetch(build_of(f"FROM debian\nRUN {(sleep := unique_sleep())}\n", timeout=3), "task")
    await eventually(lambda: not running(sleep))
    fetching = asyncio.create_task(node.fetch(build_of(f"FROM debian\nRUN setsid {sleep} & wait\n"), "task"))
    await eventually(lambda: running(sleep), 120)
    fetching.cancel()
    await node.close()
    await eventually(lambda: not running(sleep))


@pytest.mark.parametrize("host_network", [False, True])
async def test_a_step_gets_no_secret_and_reaches_this_machines_ports_only_if_allowed(
    cache, base_tar, host_network, monkeypatch
):
    monkeypatch.setenv("WANDB_API_KEY", "do-not-tell")
    node = Node(cache, substitute={"*": str(base_tar)}, host_network=host_network)
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"bash -c ': </dev/tcp/127.0.0.1/{server.getsockname()[1]}' && echo connected"
        seen = await node.read(build_of(f"FROM debian\nRUN {{ {connect}; env; }} > /seen\n"), "seen")
    assert ("connected" in seen) == host_network and "PATH=" in seen and "do-not-tell" not in seen


async def test_a_build_that_one_node_pushed_is_pulled_by_the_next(base_tar, cache, tmp_path):
    build = build_of(STAMP)
    with real_registry(tmp_path / "registry") as address:
        settings = {"substitute": {"debian": str(base_tar)}, "registry": f"{address}/team"}
        node = Node(cache, **settings)
        name = await node.published(build, "task")
        other = Node(tmp_path / "other", **settings)
        assert await other.published(build, "task") == name and not other.started
        assert await other.read(build, "stamp") == await other.read(name, "stamp") == await node.read(build, "stamp")
        assert other.started == ["pull", "pull"]
        # Its base's layers are compressed, and its own are not.
        assert await other.read(build_of(f"FROM {name}\nRUN cp /stamp /copy\n"), "copy") == await other.read(
            name, "stamp"
        )
        with pytest.raises(TaskBrokenError, match="manifest unknown"):
            await other.fetch(f"{address}/team/missing", "task")


async def test_a_registry_that_is_down_is_not_the_tasks_fault(cache, base_tar):
    with reserved_port() as port, pytest.raises(CreateFailedError, match="cannot pull"):
        await Node(cache).fetch(build_of(f"FROM 127.0.0.1:{port}/base\n"), "task")


async def test_another_node_copies_a_build_and_refuses_a_damaged_layer(node, base_tar, tmp_path):
    build = build_of(STAMP)
    entry = await node.fetch(build, "task")
    other = Node(tmp_path / "other", substitute={"*": str(base_tar)})

    async def read(digest, offset):
        return read_layer(node.cache, digest, offset)

    async def read_reversed(digest, offset):
        return (await read(digest, offset))[::-1]

    with pytest.raises(CreateFailedError, match="whole"):
        await other.fetch(build, "task", Peer(entry, read_reversed))
    await other.fetch(build, "task", Peer(entry, read))
    assert await other.read(build, "stamp") == await node.read(build, "stamp")
    assert other.started == ["copy", "copy"]


async def test_the_least_recently_used_image_that_nobody_holds_makes_room(tmp_path):
    tars = {name: tmp_path / f"{name}.tar" for name in ("held", "used_again", "old", "new")}
    for name, path in tars.items():
        path.write_bytes(layer({f"bin/{name}": bytes(1 << 20)}))
    node = Node(tmp_path / "cache", disk="7MB")
    async with node.holding(tars["held"], "held"):
        for name in ("used_again", "old", "used_again"):
            async with node.holding(tars[name], name) as image:
                (image.unpacked / image.layers[0].digest).mkdir(exist_ok=True)
            await asyncio.sleep(0.02)
        await node.fetch(tars["new"], "new")
    assert [entry.label for entry in node.cache.entries()] == [
        str(tars[name]) for name in ("held", "used_again", "new")
    ]
    assert len(list(node.cache.blobs.iterdir())) == 3 and len(list(node.cache.unpacked.iterdir())) == 1


@pytest.mark.exhaustive
async def test_the_builders_own_storage_stays_under_the_limit_too(base_tar, tmp_path):
    limit = 5 * base_tar.stat().st_size
    node = Node(tmp_path, substitute={"*": str(base_tar)}, disk=limit)
    for number in range(6):
        await node.fetch(build_of(f"FROM debian\nRUN yes {number} | head -c {limit // 12} > /large\n"), "task")
        assert int(subprocess.check_output(["du", "-sb", tmp_path]).split()[0]) < limit


async def test_a_tar_counts_by_its_contents_and_a_wrong_one_is_named(tmp_path):
    tar = tmp_path / "root.tar"
    node = Node(tmp_path / "cache", substitute={"*": str(tar)})
    keys = []
    for text in (b"old", b"new"):
        tar.write_bytes(layer({"bin/sh": text}))
        keys.append(await node.key_of(build_of(STAMP)))
        assert await node.read(tar, "bin/sh") == text.decode()
    assert keys[0] != keys[1]
    for data, said in ((layer({"manifest.json": b"[]"}), "no root file system"), (b"text", "not a whole tar")):
        tar.write_bytes(data)
        with pytest.raises(BadInputError, match=said):
            await node.fetch(tar, "task")


def test_the_hash_of_a_context_covers_names_contents_modes_and_links_but_not_order():
    plain = File(b"x")
    others = [File(b"y"), File(b"x", executable=True), replace(plain, link="x")]
    contexts = [{"a": plain}, {"b": plain}, *({"a": other} for other in others)]
    assert len({context_hash(Build(context)) for context in contexts}) == len(contexts)
    assert context_hash(Build({"a": plain, "b": plain})) == context_hash(Build({"b": plain, "a": plain}))


@pytest.mark.parametrize("files", [{"../out": File(b"x")}, {"link": File(b"", link=".."), "link/out": File(b"x")}])
def test_a_context_cannot_write_outside_its_folder(tmp_path, files):
    with pytest.raises(TaskBrokenError, match="leads out"):
        write_context(Build({"Dockerfile": File(b""), **files}), tmp_path / "context")
    assert not (tmp_path / "out").exists()


def test_an_exact_name_wins_over_a_pattern_and_a_longer_pattern_over_a_shorter():
    table = {"*": "any", "python:*": "some-python", "debian": "exact"}
    names = ["docker.io/library/debian:latest", "debian:12", "docker.io/library/python:3.12"]
    assert [substituted(name, table) for name in names] == ["exact", "any", "some-python"]
    assert substituted("debian:12", {"debian": "exact"}) == "debian:12"
