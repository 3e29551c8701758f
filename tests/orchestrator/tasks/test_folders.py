import io
import pickle
import random
import tarfile

import pyarrow
import pyarrow.parquet
import pytest

from sandloop.actors.errors import BadInputError
from sandloop.actors.records import File, Need
from sandloop.orchestrator.tasks.builtin import BUILT_IN
from sandloop.orchestrator.tasks.loading import load_tasks
from sandloop.orchestrator.tasks.settings import TaskSettings
from tests.support.tasks import GRADE_AT_FIXED_PATHS, write_files, write_task_folders

TMAX = {
    "instruction.md": "\ufeffDo it.\r\nNow.\r\n",
    "image.txt": "python:3.12-slim\r\n",
    "setup.sh": "\ufefftrue\r\n",
    "environment/seeds/data.csv": "a,b\r\n",
    "environment/seeds/tool": "#!/bin/sh\r\ntrue\r\n",
    "tests/test.sh": GRADE_AT_FIXED_PATHS.replace("\n", "\r\n"),
    "tests/._test.sh": "litter",
}


def load(path, **settings):
    return load_tasks(TaskSettings(path=str(path), **settings))


def archive(path, *members):
    """A member is a name and its content, or a name and the attributes of its header."""
    with tarfile.open(path, "w:gz") as tar:
        for name, content in members:
            data, info = content.encode() if isinstance(content, str) else b"", tarfile.TarInfo(name)
            for attribute, value in (content if isinstance(content, dict) else {"size": len(data)}).items():
                setattr(info, attribute, value)
            tar.addfile(info, io.BytesIO(data))
    return path


@pytest.mark.parametrize("form", ["itself", "parent", "linked", "archive"])
def test_a_tmax_task_loads_in_any_wrapping_with_runnable_scripts_and_untouched_data(tmp_path, form):
    folder = write_files(tmp_path / "all" / "one", TMAX)
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "one").symlink_to(folder)
    packed = archive(tmp_path / "t.tgz", *((f"./top/one/{name}", text) for name, text in TMAX.items()))
    (task,) = load({"itself": folder, "parent": folder.parent, "linked": tmp_path / "links", "archive": packed}[form])
    assert (task.id, task.image, task.messages[0]["content"]) == ("one", "python:3.12-slim", "Do it.\nNow.")
    assert task.needs == {Need.IMAGE, Need.PRIVATE_PATHS}
    assert pickle.loads(pickle.dumps(task)).files == {
        "setup.sh": File(b"true\n"),
        "seeds/data.csv": File(b"a,b\r\n"),
        "seeds/tool": File(b"#!/bin/sh\r\ntrue\r\n"),
        "tests/test.sh": File(GRADE_AT_FIXED_PATHS.encode()),
    }


@pytest.mark.parametrize("spelling", [str.upper, str.title])
def test_a_tasks_own_files_are_found_in_any_letter_case(tmp_path, spelling):
    files = {"instruction.md": "Go.", "image.txt": "debian", "task.toml": "[Agent]\nTimeout_Sec = 9"}
    files |= {"setup.sh": "a", "tests/test.sh": "b", "solution/solve.sh": "c", "environment/dockerfile": "WORKDIR /w"}
    files = {spelling(name): text for name, text in files.items()} | {spelling("environment/seeds/") + "A.txt": "d"}
    litter = {".DS_Store": b"\0", "__MACOSX/one/._instruction.md": b"\0"}
    (task,) = load(write_files(write_files(tmp_path / "one", files).parent, litter))
    assert (task.messages[0]["content"], task.image, task.time_limit, task.workdir) == ("Go.", "debian", 9, "/w")
    sent = {"setup.sh": b"a", "tests/test.sh": b"b", "solution/solve.sh": b"c", "seeds/A.txt": b"d"}
    assert {path: file.data for path, file in task.files.items()} == sent


def test_harbors_variables_and_network_mode_mean_what_they_say(tmp_path):
    settings = '[environment]\nnetwork_mode = "Public"\nenv = {Debug = true, URL = "${HOST:-db}:${PORT:-5432}"}'
    (task,) = load(write_files(tmp_path, {"instruction.md": "Go.", "task.toml": settings}))
    assert (task.variables, task.offline) == ({"Debug": "true", "URL": "db:5432"}, False)


def test_an_archive_that_git_lfs_never_fetched_is_named(tmp_path):
    with pytest.raises(BadInputError, match="a Git LFS pointer"):
        load(write_files(tmp_path, {"task-data.tar.gz": "version https://git-lfs.github.com/spec/v1\n"}))


def test_tmax_rows_give_the_prompt_and_their_nulls_override_nothing(tmp_path):
    archive(tmp_path / "task-data.tar.gz", *((f"{task}/{name}", text) for task in "abc" for name, text in TMAX.items()))
    configs = [
        {"task_id": "a", "image": "own", "max_steps": 5, "env_configs": None},
        {"task_id": "b"},
        {"max_steps": 7, "env_configs": [{"task_id": "c", "max_steps": None}]},
    ]
    rows = [{"messages": [{"role": "user", "content": "Row."}], "ground_truth": "", "env_config": c} for c in configs]
    (tmp_path / "data").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "data" / "train-0.parquet")
    for source in (tmp_path, tmp_path / "data" / "train-0.parquet"):
        assert [(task.id, task.image, task.max_turns, task.messages[0]["content"]) for task in load(source)] == [
            ("a", "own", 5, "Row."),
            ("b", "python:3.12-slim", None, "Row."),
            ("c", "python:3.12-slim", 7, "Row."),
        ]


def test_a_harbor_task_brings_its_settings_and_none_of_the_users_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", "hunter2")
    settings = """[agent]\ntimeout_sec = 90\n[verifier]\ntimeout_sec = 900\nenv = {V = 1}
[environment]\nmemory_mb = 512\nallow_internet = false\nenv = {A = "1", KEY = "${API_KEY}", B = "${B:-two}"}"""
    dockerfile = "FROM debian\nWORKDIR /srv\nCOPY a.txt .\nCOPY --chown=1 lib /opt/lib\nCOPY --from=x a.txt /no"
    files = {"instruction.md": "Go.", "task.toml": settings, "environment/Dockerfile": dockerfile}
    (task,) = load(write_files(tmp_path, files | {"environment/a.txt": "a", "environment/lib/b.py": "b"}))
    assert (task.time_limit, task.grader_timeout, task.memory, task.offline) == (90, 900, 512 << 20, True)
    assert (task.workdir, task.variables) == ("/srv", {"A": "1", "KEY": "", "B": "two"})
    assert task.grader_variables == {"V": "1"}
    assert set(task.files) == {"root/srv/a.txt", "root/opt/lib/b.py"} and Need.IMAGE in task.needs


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"instruction.md": " \n"}, "instruction.md is missing or empty"),
        ({"task.toml": "[agent]\ntimeout_sec = 'soon'"}, "task.toml: agent.timeout_sec"),
        ({"task.toml": "\n[agent"}, "task.toml: not valid TOML"),
        ({"task.toml": "[[steps]]\nname = 'a'"}, "steps/a/instruction.md is missing or empty"),
        ({"task.toml": "[agent]\ntimeout_sec = inf"}, "agent.timeout_sec: should be a finite number, not inf."),
        ({"task.toml": "agent = 1"}, "task.toml: agent: should be a table of keys and values, not 1."),
        ({"task.toml": "environment.env.A = [1]"}, "task.toml: environment.env.A: should be text in quotes, not [1]."),
        ({"task.toml": "environment.memory = 'big'"}, "task.toml: environment.memory: should be bytes, or a size"),
        ({"task.toml": "[[steps]]\nmin_reward = 1"}, "task.toml: steps.0.name: not set."),
        ({"image.txt": "# Ours.\ndebian"}, "image.txt: should be one image's name and nothing else"),
        ({"tests/big": "x" * 2000}, "raise tasks.max_task_size"),
    ],
)
def test_a_bad_folder_is_named(tmp_path, files, message):
    write_files(write_task_folders(tmp_path) / "task-1", files)
    with pytest.raises(BadInputError) as caught:
        load(tmp_path, max_task_size=1000)
    assert "task-1" in str(caught.value) and message in str(caught.value)


def test_a_dockerfile_that_would_be_ignored_gets_a_warning_whose_advice_works(tmp_path, caplog):
    folder = write_files(write_task_folders(tmp_path) / "task-1", {"environment/Dockerfile": "FROM debian"})
    assert not load(folder)[0].build and "task-1: its Dockerfile is not built" in caplog.text
    caplog.clear()
    (folder / "task.toml").touch()
    assert load(folder)[0].build and "Dockerfile" not in caplog.text


def test_a_link_cannot_bring_one_of_the_users_files_into_a_task(tmp_path):
    (tmp_path / "private").write_text("secret")
    (write_task_folders(tmp_path / "tasks") / "task-0" / "tests" / "link").symlink_to(tmp_path / "private")
    with pytest.raises(BadInputError, match="leads out of the tasks"):
        load(tmp_path / "tasks")


@pytest.mark.parametrize(
    "member",
    [
        ("t/../../escaped", "x"),
        ("{tmp}/escaped", "x"),
        ("t/tests/link", {"type": tarfile.SYMTYPE, "linkname": "../../../escaped"}),
        ("t/tests/link", {"type": tarfile.LNKTYPE, "linkname": "/escaped"}),
    ],
)
def test_an_archive_cannot_reach_outside_itself(tmp_path, member):
    path = archive(tmp_path / "t.tar.gz", ("t/instruction.md", "Go."), (member[0].format(tmp=tmp_path), member[1]))
    with pytest.raises(BadInputError, match="leads out of the archive"):
        load(path)
    assert list(tmp_path.iterdir()) == [path]


def test_an_archive_keeps_modes_inner_links_and_empty_folders(tmp_path):
    members = [
        ("t/instruction.md", "Go."),
        ("t/tests/a", {"mode": 0o755}),
        ("t/tests/empty", {"type": tarfile.DIRTYPE, "mode": 0o755}),
    ]
    (task,) = load(archive(tmp_path / "t.tar.gz", *members, ("t/tests/b", {"type": tarfile.SYMTYPE, "linkname": "a"})))
    assert dict(task.files) == {"tests/a": File(b"", True), "tests/b": File(b"", True), "tests/empty/": File(b"")}


@pytest.fixture(params=["folder", "archive"])
def load_packed(request, tmp_path):
    def load_packed(folder):
        if request.param == "folder":
            return load(folder)
        with tarfile.open(tmp_path / "packed.tar", "w") as tar:
            tar.add(folder, ".")
        return load(tmp_path / "packed.tar")

    return load_packed


def link(folder, links):
    for name, target in links.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(target)


def test_seeds_keep_their_bytes_modes_and_links(tmp_path, load_packed):
    contents = {"run.sh": b"\xef\xbb\xbf#!/bin/sh\r\n", "wide.sh": "a\r\n".encode("utf-16"), "keys/id": b"k"}
    seeds = write_files(write_task_folders(tmp_path / "all", 1) / "task-0/environment/seeds", contents)
    (tmp_path / "private").write_text("secret")
    links = {"near": "keys/id", "folder": "keys", "keys/up": "..", "gone": "missing", "loop": "loop"}
    links |= {"host": str(tmp_path / "private"), "system": "/etc/nothing", "beside": "../elsewhere"}
    link(seeds, links)
    for name, mode in {"run.sh": 0o4750, "wide.sh": 0o444, "keys/id": 0o600, "keys": 0o700}.items():
        (seeds / name).chmod(mode)
    (task,) = load_packed(tmp_path / "all")
    files = task.files_under("seeds")
    assert {name: files[name].data for name in contents} == contents
    assert {name: (file.link, file.data) for name, file in files.items() if name in links} == {
        name: (target, b"") for name, target in links.items()
    }
    modes = {name: file.mode for name, file in files.items() if name not in links}
    assert modes == {"run.sh": 0o4750, "wide.sh": 0o444, "keys/id": 0o600, "keys/": 0o700}


def test_a_seed_that_links_to_files_which_tasks_share_becomes_a_copy(tmp_path, load_packed):
    tasks = write_files(write_task_folders(tmp_path / "all", 1), {"shared/lib/a": "a", "shared/b": "b"})
    link(tasks, {"shared/lib/same": "a", "shared/lib/outer": "../b", "shared/chain": "b"})
    link(tasks / "task-0/environment/seeds", {"lib": "../../../shared/lib", "b": "../../../shared/chain"})
    (task,) = load_packed(tasks)
    found = {name: file.link or file.data for name, file in task.files_under("seeds").items() if name != "lib/"}
    assert found == {"lib/a": b"a", "lib/same": "a", "lib/outer": b"b", "b": b"b"}


def test_a_seed_that_stands_for_a_file_outside_the_tasks_is_refused(tmp_path):
    (tmp_path / "blob").write_text("secret")
    link(write_task_folders(tmp_path / "all", 1) / "task-0/environment/seeds", {"data": "../../../../blob"})
    with pytest.raises(BadInputError, match="seeds/data: this link is broken, or leads out of the tasks"):
        load(tmp_path / "all")


def test_a_link_in_the_tests_cannot_reach_the_host_through_a_seeds_link(tmp_path, load_packed):
    write_files(tmp_path, {"private/key": "secret"})
    links = {"environment/seeds/out": tmp_path / "private", "tests/key": "../environment/seeds/out/key"}
    link(write_task_folders(tmp_path / "all", 1) / "task-0", links)
    with pytest.raises(BadInputError, match="leads out of the"):
        load_packed(tmp_path / "all")


def test_folders_that_link_to_each_other_are_refused(tmp_path, load_packed):
    link(write_task_folders(tmp_path / "all", 1) / "task-0", {"tests/a": "../solution", "solution/b": "../tests"})
    with pytest.raises(BadInputError, match="link"):
        load_packed(tmp_path / "all")


def test_a_dockerfile_copies_bytes_modes_and_inner_links_and_follows_a_link_that_it_names(tmp_path, load_packed):
    dockerfile = "FROM debian\nCOPY latest /opt/lib\nCOPY start /srv/\nCOPY v* /all/"
    files = {"instruction.md": "Go.", "task.toml": "", "environment/Dockerfile": dockerfile}
    task_folder = write_files(tmp_path / "one", files | {"environment/v2/bin/run.sh": "a\r\n"})
    link(task_folder / "environment", {"latest": "v2", "start": "v2/run", "v2/run": "bin/run.sh"})
    for name, mode in {"v2/bin/run.sh": 0o700, "v2/bin": 0o750, "v2": 0o700}.items():
        (task_folder / "environment" / name).chmod(mode)
    (task,) = load_packed(task_folder)
    script = File(b"a\r\n", True, mode=0o700)
    folder = {"bin/run.sh": script, "bin/": File(b"", mode=0o750), "run": File(b"", link="bin/run.sh")}
    assert task.files_under("root/opt/lib") == task.files_under("root/all") == folder
    assert task.files["root/srv/start"] == script and task.files["root/opt/lib/"].mode is None


@pytest.mark.parametrize("entry", ["tests/test.sh", "solution/solve.sh"])
@pytest.mark.parametrize(
    ("use", "mended"),
    [
        ('bash -e "$SANDLOOP_TESTS/other.sh"\n', True),
        ('. "$(dirname "$0")/other.sh"\n', True),
        ("if MODE=1 timeout 5 /tests/other.sh; then :; fi\n", True),
        ("cd /tests && ./other.sh | grep ok\n", True),
        ("for check in /tests/*.sh; do bash $check; done\r\n", True),
        ("true # other.sh\n", False),
        ("cp /solution/other.sh /app/\n", False),
        ("./other.sh && cmp other.sh /tests/other.sh\n", False),
        ('[ "$(cat run.sh)" = "$(cat /tests/other.sh)" ]\r\n', False),
    ],
)
def test_a_helper_script_gets_unix_line_ends_and_a_script_that_is_data_does_not(tmp_path, entry, use, mended):
    other = entry.split("/")[0] + "/other.sh"
    (task,) = load(write_files(tmp_path, {"instruction.md": "Go.", entry: use, other: "a\r\nb\r\n"}))
    assert task.files[other].data == (b"a\nb\n" if mended else b"a\r\nb\r\n")
    assert task.files[entry].data == use.replace("\r", "").encode()


def test_a_huge_member_is_refused_by_its_header_and_a_cut_archive_is_not_half_read(tmp_path):
    header = tarfile.TarInfo("t/huge")
    header.size = 1 << 40
    (tmp_path / "huge.tar").write_bytes(header.tobuf())
    with pytest.raises(BadInputError, match="t/huge: holds more than 256 MB"):
        load(tmp_path / "huge.tar")
    whole = archive(tmp_path / "cut.tar.gz", *((f"{n}/instruction.md", f"Task {n**9}") for n in range(500)))
    whole.write_bytes(whole.read_bytes()[:3000])
    with pytest.raises(BadInputError, match="cut short"):
        load(whole)


@pytest.mark.parametrize("name", ["shell", "shell-multiturn", "shell-mixed"])
def test_held_out_built_in_tasks_share_no_file_name_with_the_training_ones(name):
    train, held = (
        {path for task in BUILT_IN[name](part) for path in task.files_under("seeds")} for part in (False, True)
    )
    assert train & held == {"keep.txt"} and len(held) > 20


@pytest.mark.parametrize("kind", ["gz", "xz", "bz2"])
def test_one_flipped_bit_in_an_archive_is_noticed(tmp_path, kind):
    write_files(tmp_path / "t", {"instruction.md": "Go.", "tests/data": random.Random(0).randbytes(50_000)})
    with tarfile.open(path := tmp_path / f"t.tar.{kind}", f"w:{kind}") as tar:
        tar.add(tmp_path / "t", "t")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(BadInputError, match="damaged"):
        load(path)


def test_held_out_seeds_are_not_trained_on():
    train, held = ({task.data["reset"]["seed"] for task in BUILT_IN["seeds"](held_out)} for held_out in (False, True))
    assert (len(train), len(held), train & held) == (512, 64, set())
