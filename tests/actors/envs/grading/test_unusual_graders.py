"""Graders that do for themselves what would be tampering if the agent did it keep giving their own rewards."""

import uuid
from dataclasses import replace

import pytest

from sandloop.actors.records import File
from sandloop.orchestrator.config import load_config
from sandloop.orchestrator.tasks.loading import load_tasks
from tests.support.episodes import Rig
from tests.support.services.fixtures import on, settings_of
from tests.support.tasks import SUBMIT, fenced, terminal_task, write_files, write_rows

REWARD = "\necho $(($? == 0)) > /logs/verifier/reward.txt"
PYTEST = "pytest /tests/test_it.py"
TEST = "def test_it(): assert open('/app/answer').read() == '42\\n'\n"
CHECK = "open('/app/answer').read() == '42\\n'"
WRITES = f"open(os.path.join('/logs', 'verifier', 'reward.txt'), 'w').write(str(int({CHECK})))"

GRADERS = {
    "reward path put together": ("python3 /tests/c.py", {"c.py": f"import os; {WRITES}"}),
    "reward path only in a comment": ("# /logs/verifier\npython3 /tests/c.py", {"c.py": f"import os; {WRITES}"}),
    "reward folder from the environment": (
        "python3 /tests/c.py",
        {"c.py": f"import os; open(os.environ['SANDLOOP_VERIFIER'] + '/reward.txt', 'w').write(str(int({CHECK})))"},
    ),
    "tests' path put together": ("d=/te; cat ${d}sts/expected | cmp answer" + REWARD, {"expected": "42\n"}),
    "tests by a relative path": ("grep -q 4 answer && cmp answer ../tests/expected" + REWARD, {"expected": "42\n"}),
    "tests' folder in a variable of the image": ("pytest $TEST_DIR/test_it.py" + REWARD, {"test_it.py": TEST}),
    "tests copied as a folder": ("cp -r /tests /app/ && pytest /app/tests" + REWARD, {"test_it.py": TEST}),
    "tests in a package": (PYTEST + REWARD, {"test_it.py": TEST, "__init__.py": ""}),
    "pytest with another root": (f"{PYTEST} --rootdir /app{REWARD}", {"test_it.py": TEST}),
    "tests in their own folder, through tee": (
        "set -e; cd /tests; python3 -m pytest test_it.py | tee /logs/verifier/log\n"
        "echo $((PIPESTATUS[0] == 0)) > /logs/verifier/reward.txt",
        {"test_it.py": TEST},
    ),
    "tests beside the script": ('cd "$(dirname "$0")"; pytest test_it.py' + REWARD, {"test_it.py": TEST}),
    "a route called /tests": (
        PYTEST + REWARD,
        {"test_it.py": TEST + "def test_url():\n    url = '/tests'\n    assert len(url) == 6"},
    ),
    "tests edited by test.sh": (
        f"sed -i s/41/42/ /tests/test_it.py; {PYTEST}{REWARD}",
        {"test_it.py": TEST.replace("42", "41")},
    ),
    "conftest.py that skips and forgives": (
        PYTEST + REWARD,
        {
            "test_it.py": TEST + "def test_slow(): assert 0\ndef test_optional(): assert 0",
            "conftest.py": "import pytest\ndef pytest_collection_modifyitems(items):\n"
            "    items[1].add_marker(pytest.mark.skip)\n"
            "def pytest_sessionfinish(session):\n    session.exitstatus = int(session.testsfailed > 1)",
        },
    ),
    "some tests are expected to fail": (
        f"{PYTEST} -rA | grep -q 'PASSED.*test_it$'{REWARD}",
        {"test_it.py": TEST + "def test_old_fault(): assert 0"},
    ),
    "pytest called from a script": (
        "python3 /tests/test_it.py" + REWARD,
        {"test_it.py": TEST + "if __name__ == '__main__':\n    import pytest\n    exit(pytest.main([__file__]))"},
    ),
    "pytest in isolated mode": ("python3 -I -m pytest /tests/test_it.py" + REWARD, {"test_it.py": TEST}),
    "script that leaves by os._exit": ("python3 /tests/c.py" + REWARD, {"c.py": f"import os; os._exit(not {CHECK})"}),
    "script that catches an exit": (
        "python3 /tests/c.py" + REWARD,
        {"c.py": f"import sys\ntry: sys.exit(3)\nexcept SystemExit as error: assert error.code == 3\nassert {CHECK}"},
    ),
    "script on standard input": (f"python3 - <<'END'\nassert {CHECK}\nEND{REWARD}", {}),
    "tests with a pool of processes": (
        PYTEST + REWARD,
        {"test_it.py": TEST + "def test_pool():\n    import multiprocessing as m\n    m.Pool(2).map(abs, [1])"},
    ),
    "tests that run pytest to see it fail": (
        PYTEST + REWARD,
        {
            "test_it.py": TEST
            + "import subprocess\ndef test_inner(): assert subprocess.run(['pytest', 'no']).returncode"
        },
    ),
}


async def play(sandbox, command, task):
    return await Rig(sandbox["backend"], [fenced(command), fenced(SUBMIT)], sandbox=sandbox).run(task)


@on("bubblewrap")
@pytest.mark.parametrize("name", GRADERS)
@pytest.mark.slow
async def test_the_right_answer_gets_1_and_a_wrong_one_0(with_pytest, name):
    script, files = GRADERS[name]
    files = {f"tests/{path}": text for path, text in files.items()}
    task = terminal_task(script, files, grader_variables={"TEST_DIR": "/tests"})
    for answer, reward in ((42, 1), (41, 0)):
        episode = await play(with_pytest, f"echo {answer} > answer", task)
        assert (episode.outcome, episode.reward) == ("submitted", reward), (episode.detail, episode.grader.output)


@on("bubblewrap")
async def test_what_the_tests_do_only_on_the_way_to_a_pass_is_learned_from_the_solution(with_pytest):
    files = {"tests/expected": "42\n", "solution/solve.sh": "echo 42 > answer"}
    task = terminal_task("d=/te; [ -e answer ] && cmp answer ${d}sts/expected" + REWARD, files)
    assert (await play(with_pytest, "echo 42 > answer", task)).reward == 1


@on("bubblewrap")
async def test_a_module_with_a_standard_name_is_imported_where_the_task_asks_for_it(with_pytest):
    test = "from colorsys import answer\ndef test_it(): assert answer == 42"
    task = terminal_task(f"python3 -m {PYTEST}{REWARD}", {"tests/test_it.py": test})
    asks = replace(task, messages=({"role": "user", "content": "Write colorsys.py."},))
    has = replace(task, files=task.files | {"seeds/colorsys.py": File(b"answer = 0")})
    rewards = [(await play(with_pytest, "echo answer = 42 > colorsys.py", one)).reward for one in (asks, has, task)]
    assert rewards == [1, 1, 0]


@on("bubblewrap")
async def test_a_part_of_the_reward_stands_although_the_agents_code_crashes_pytest(with_pytest):
    script = "python3 -m pytest /tests/test_it.py && part=1 || part=0.5\necho $part > /logs/verifier/reward.txt"
    task = terminal_task(script, {"tests/test_it.py": "import main"})
    assert (await play(with_pytest, "echo 'import os; os.abort()' > main.py", task)).reward == 0.5


@on("bubblewrap")
async def test_a_script_that_only_starts_the_agents_program_may_be_ended_by_it(with_pytest):
    task = terminal_task("python3 -c 'import cli; cli.main()' | grep -x 42" + REWARD)
    episode = await play(with_pytest, "echo 'def main(): print(42); exit(0)' > cli.py", task)
    assert (episode.outcome, episode.reward) == ("submitted", 1)


@on("bubblewrap")
async def test_the_graders_output_shows_the_paths_that_the_task_knows(with_pytest):
    episode = await play(with_pytest, "true", terminal_task(f"echo $0 /logs/verifier{REWARD}"))
    assert episode.grader.output == "/tests/test.sh /logs/verifier\n"


def tmax_task(folder, **config):
    files = {"instruction.md": "Wait.", "tests/test.sh": "pwd" + REWARD}
    write_files(folder / "task-data/one", files)
    row = {"messages": [{"role": "user", "content": "Wait."}], "env_config": {"task_id": "one", **config}}
    path = write_rows(folder / "rows.jsonl", row)
    (task,) = load_tasks(load_config(None, {"tasks.path": str(path)}).tasks, False)
    return task


@on("docker", "opensandbox")
async def test_a_tmax_task_is_graded_from_its_images_working_folder(service, registry, tmp_path):
    image = registry.add(f"library/{uuid.uuid4().hex}", WorkingDir="/var/tmp").removeprefix("library/")
    episode = await play(settings_of(service), "true", tmax_task(tmp_path, image=image))
    assert episode.grader.output == "/var/tmp\n"


async def test_without_its_image_a_tmax_task_is_graded_from_the_root(bubblewrap, tmp_path):
    assert (await play({"backend": bubblewrap}, "true", tmax_task(tmp_path))).grader.output == "/\n"
