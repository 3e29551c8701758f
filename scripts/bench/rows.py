"""Measures the time and the peak memory of `train --dry-run` on a large file of rows, and on files of zeros.

With the defaults, 150,000 rows of up to 575 MB take 242 to 328 MB of memory, by format.
"""

import argparse
import csv
import gzip
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

ROW_FILES = ("rows.jsonl", "rows.json", "rows.csv", "rows.parquet")
ZERO_FILES = ("zeros.jsonl", "zeros.jsonl.gz", "zeros.tar.gz", "zeros.zip")
BLOCK = 1 << 20


def rows(count: int) -> Iterator[dict[str, str]]:
    """DeepCoder rows of about 3.8 kB, no two alike."""
    generator = random.Random(0)
    for number in range(count):
        inputs = [generator.randbytes(50).hex() for _ in range(10)]
        tests = json.dumps({"inputs": inputs, "outputs": inputs})
        yield {"task_id": f"echo-{number}", "problem": f"Echo this. {generator.randbytes(810).hex()}", "tests": tests}


def write_rows(root: Path, count: int) -> None:
    import pyarrow
    import pyarrow.parquet

    with (root / "rows.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows(count))
    with (root / "rows.json").open("w") as file:
        json.dump(list(rows(count)), file)
    with (root / "rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["task_id", "problem", "tests"])
        writer.writeheader()
        writer.writerows(rows(count))
    # One row group, which is the hardest case.
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows(count))), root / "rows.parquet", count)


def write_zeros(root: Path, megabytes: int) -> None:
    with (root / "zeros.jsonl").open("wb") as file:
        file.truncate(megabytes * BLOCK)
    # gzip's members may follow one another, so one block is packed once.
    packed = gzip.compress(bytes(BLOCK)) * megabytes
    (root / "zeros.jsonl.gz").write_bytes(packed)
    header = tarfile.TarInfo("task/zeros")
    header.size = megabytes * BLOCK
    (root / "zeros.tar.gz").write_bytes(gzip.compress(header.tobuf()) + packed)
    with (
        zipfile.ZipFile(root / "zeros.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("task/zeros", "w", force_zip64=True) as member,
    ):
        for _ in range(megabytes):
            member.write(bytes(BLOCK))


def write_all(root: Path, count: int, megabytes: int) -> None:
    write_rows(root, count)
    write_zeros(root, megabytes)


def measure(path: Path, status: int) -> None:
    command = [sys.executable, "-m", "sandloop", "train", "quickstart", "--dry-run", "--tasks.path", path.name]
    began = time.perf_counter()
    with subprocess.Popen(command, cwd=path.parent, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        assert process.stderr
        said = process.stderr.read().decode().strip()
        _, ending, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    if os.waitstatus_to_exitcode(ending) != status:
        sys.exit(f"{path.name}: should have ended with status {status}. {said}")
    size = path.stat().st_size / 1e6
    print(f"{path.name} ({size:,.0f} MB): {seconds:.1f} s, {usage.ru_maxrss * 1024 / 1e6:,.0f} MB of memory. {said}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=150_000)
    parser.add_argument("--zeros", type=int, default=5 << 10, help="in MB; above 256, or an archive may hold them")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        # A child's peak starts at its parent's size, so this process must stay small.
        with multiprocessing.Pool(1) as pool:
            pool.apply(write_all, (root, arguments.rows, arguments.zeros))
        for name in ROW_FILES:
            measure(root / name, status=0)
        for name in ZERO_FILES:
            measure(root / name, status=2)


if __name__ == "__main__":
    main()
