"""`run` on cold scripts. Most avoid torch, since importing it is what makes a cold start slow."""

import os
import pickle
import subprocess
import sys
import sysconfig

import pytest

from course_lib import UnexpectedVerdict, UsageError, run
from course_lib.probe.cores import usable_cores
from tests.support import CASES, TORCHRUN_OPTIONS, WORKERS, line_of, verdict_of


@pytest.fixture
def script(tmp_path):
    def write(text, name="script.py"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def test_output_is_kept_apart_by_rank_and_threads_are_shared_out(capsys):
    job = run(WORKERS, ["greet"])
    assert (job.verdict, job.findings, job.results) == ("ok", (), None)
    assert list(job.outputs) == [0, 1]
    for rank, output in job.outputs.items():
        threads = int(output.stdout.split(f"hello from {rank} on ")[1].split()[0])
        assert 1 <= threads <= max(1, usable_cores() // 2)
        assert output.stdout.endswith(" threads\nfrom C\n")
        assert f"complaint of {rank}\n" in output.stderr
    shown = capsys.readouterr()
    assert "[rank 1] hello from 1" in shown.out
    assert "[rank 0] complaint of 0" in shown.err


def test_the_cause_comes_first_although_a_peer_complained_earlier():
    with pytest.raises(UnexpectedVerdict) as raised:
        run(WORKERS, ["raise_late"])
    (finding,) = raised.value.run.findings
    assert finding.message == "Rank 1 raised ValueError: the true cause"
    assert (finding.locations[0].rank, finding.locations[0].line) == (1, line_of(WORKERS, "the true cause"))
    assert 'raise ValueError("the true cause")' in str(raised.value)
    assert "by peer" not in str(raised.value)
    assert pickle.loads(pickle.dumps(raised.value)).run.verdict == "crashed"


@pytest.mark.cold
def test_a_spawning_script_with_bom_crlf_and_an_accented_path(tmp_path):
    path = tmp_path / "leçon un" / "entraîné 1.py"
    path.parent.mkdir()
    path.write_bytes(b"\xef\xbb\xbf" + WORKERS.read_bytes().replace(b'"fork"', b'"spawn"').replace(b"\n", b"\r\n"))
    job = run(path, ["stubborn", tmp_path, "raise"], expect="crashed")
    assert job.findings[0].locations[0].file == str(path)
    assert job.findings[0].locations[0].line == line_of(WORKERS, "on purpose")


def test_ranks_that_mp_spawn_did_not_start_are_watched_too(script):
    path = script("""
import multiprocessing, torch.distributed as dist
from course_lib.distributed import local_rendezvous

def worker(rank, init_method):
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=2)
    print("I am", rank)
    dist.barrier()
    assert rank == 0, "only rank 1 fails"

with local_rendezvous() as init_method:
    ranks = [multiprocessing.get_context("fork").Process(target=worker, args=(r, init_method)) for r in range(2)]
    [process.start() for process in ranks]
    [process.join() for process in ranks]
""")
    job = run(path, expect="crashed")  # although the script itself exits with 0
    assert job.findings[0].message == "Rank 1 raised AssertionError: only rank 1 fails"
    assert [output.stdout.splitlines()[-1] for output in job.outputs.values()] == ["I am 0", "I am 1"]


def test_a_fork_server_of_the_scripts_own_works(script):
    path = script("""
import multiprocessing
def child(queue):
    queue.put("from the child")
if __name__ == "__main__":
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=child, args=(queue := context.SimpleQueue(),))
    process.start()
    process.join()
    print(process.exitcode or queue.get())
""")
    assert run(path).main.stdout == "from the child\n"


def test_the_script_sees_what_plain_python_would_show_it(script):
    path = script("import os, sys; print(__name__, sys.argv, sys.path, os.getcwd(), 'torch' in sys.modules)")
    plain = subprocess.check_output([sys.executable, path, "--flag", "two words", "3"], text=True)
    assert run(path, ["--flag", "two words", 3]).main.stdout == plain
    assert run(path, "--flag 'two words' 3").main.stdout == plain


def test_an_existing_sitecustomize_still_runs(script, monkeypatch, tmp_path):
    script("marker = 'theirs'", "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert run(script("import sitecustomize; print(sitecustomize.marker)")).main.stdout == "theirs\n"


def test_a_helper_process_keeps_its_own_output_and_errors(script):
    path = script("""
import subprocess, sys
helper = subprocess.run([sys.executable, "-c", "print('out'); 1 / 0"], capture_output=True, text=True)
print(helper.stdout.strip(), helper.stderr.splitlines()[-1])
""")
    assert run(path).main.stdout == "out ZeroDivisionError: division by zero\n"


@pytest.mark.parametrize(
    ("text", "message", "lines"),
    [
        ("\nraise KeyError('k')", "The script raised KeyError: 'k'", [2]),
        ("\n\ndef broken(:", "The script raised SyntaxError: invalid syntax", [3]),
        ("import copy; copy.copy(n for n in ())", "The script raised TypeError: cannot pickle", [1]),
        ("raise SystemExit(3)", "The script exited with status 3.", []),
        ("import os; os.kill(os.getpid(), 9)", "The script was killed by SIGKILL.", [1]),
    ],
)
def test_a_failure_outside_the_ranks(script, text, message, lines):
    (finding,) = run(script(text), expect="crashed").findings
    assert finding.message.startswith(message)
    assert [location.line for location in finding.locations] == lines


def test_bytes_that_are_not_utf8_do_no_harm(script):
    assert run(script(r"import os; os.write(1, b'caf\xc3\xa9 \xff\n')")).main.stdout == "café \ufffd\n"


def test_success_is_an_error_where_a_failure_was_expected(script):
    with pytest.raises(UnexpectedVerdict, match="expected 'crashed', got verdict: ok"):
        run(script("pass"), expect="crashed")


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("nowhere.py", {}, "no script `nowhere.py`"),
        (WORKERS.parent, {}, "is a folder"),
        (WORKERS, {"expect": "fine"}, "no verdict 'fine'"),
        (WORKERS, {"timeout": 0}, "positive number"),
        (WORKERS, {"timeout": float("nan")}, "positive number"),
        (WORKERS, {"args": 2}, "list or a tuple"),
    ],
)
def test_a_wrong_call_is_refused(path, options, message):
    with pytest.raises(UsageError, match=message):
        run(path, **options)


def test_a_module_is_run_as_python_would(script, tmp_path):
    script(
        "import sys\ntry:\n    {}[sys.argv[1]]\nexcept KeyError as error:\n    raise SystemExit(2) from error", "a.py"
    )
    _, found = verdict_of("run", "-m", "a", "--timeout", cwd=tmp_path)
    assert found["findings"][0]["message"].startswith("The script raised KeyError: '--timeout'.")
    assert found["findings"][0]["locations"] == [{"rank": None, "file": "a.py", "line": 3}]


@pytest.mark.cold
def test_a_shell_script_starts_torchrun_from_an_environment_without_the_course(script, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    (packages,) = tmp_path.glob("other/lib/*/site-packages")
    for package in os.scandir(sysconfig.get_path("purelib")):
        if "course" not in package.name:
            os.symlink(package.path, packages / package.name)
    lines = [
        "#!/bin/sh",
        "other/bin/python -c 'import course_lib' 2>/dev/null && exit 9",
        f"other/bin/python -m torch.distributed.run {' '.join(TORCHRUN_OPTIONS)} {CASES}/first_step_log.py",
    ]
    script("\n".join(lines), "launch.sh").chmod(0o755)
    done, found = verdict_of("run", "./launch.sh", cwd=tmp_path)
    assert [finding["kind"] for finding in found["findings"]] == ["collective-mismatch"]
    assert "ddp-course: Stopped ranks 0 and 1, because the ranks are desynced" in done.stderr


def test_a_failure_that_a_shell_script_passes_on_is_traced_to_its_line(script, tmp_path):
    script("\nraise KeyError('k')")
    _, found = verdict_of("run", "sh", "-c", f"{sys.executable} script.py || exit 4", cwd=tmp_path)
    assert [(it["message"], it["locations"][0]["line"]) for it in found["findings"]] == [
        ("The script raised KeyError: 'k'", 2)
    ]


def test_a_script_needs_no_suffix_and_a_shell_gets_the_usual_signals(script, tmp_path):
    script("import sys; print(sys.argv[1:])", "train")
    assert verdict_of("run", "train", "--", "a", cwd=tmp_path)[0].stdout.startswith("[main] ['--', 'a']")
    assert not verdict_of("run", "sh", "-c", "yes | head -n 1", cwd=tmp_path)[0].stderr
