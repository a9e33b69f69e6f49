"""`benchmarks/gpu.py` must waste none of a GPU's time."""

import json

import gpu
import pytest

pytestmark = pytest.mark.slow


def test_a_rehearsal_passes_its_checks_and_a_failure_loses_no_result(tmp_path, monkeypatch):
    out = tmp_path / "gpu.json"

    def failing(scale, implementation):
        assert "numba read int8" in json.loads(out.read_text())
        raise RuntimeError("the launch failed")

    monkeypatch.setattr(gpu, "SUITES", {"lookups": gpu.time_lookups, "bad": failing} | gpu.SUITES)
    assert gpu.main(["--rehearse", "--implementations", "numba", "--out", str(out)]) == 1
    results = json.loads(out.read_text())
    assert [name for name in results if "failed" in name] == ["numba bad failed"]
    assert results["numba bad failed"][-1] == "RuntimeError: the launch failed"
    last_of_each = ["write 1,048,576 rows, full", "search int8, 32 queries", "pooled lookup"]
    assert all(results[f"numba {name}"]["µs"] > 0 for name in [*last_of_each, "step, collect"])


def test_the_output_of_tests_that_time_out_is_kept(tmp_path, monkeypatch):
    tests = tmp_path / "test_hanging.py"
    tests.write_text(
        "import pathlib, time\n"
        "def test_wrong(): assert 6 * 7 == 43\n"
        f"def test_hangs(): pathlib.Path({str(tmp_path / 'hanging')!r}).touch(); time.sleep(600)\n"
    )

    class Impatient(gpu.subprocess.Popen):
        def wait(self, timeout=None):
            """The clock starts once the test hangs, however slow the machine."""
            while self.poll() is None and not (tmp_path / "hanging").exists():
                gpu.time.sleep(0.01)
            return super().wait(timeout)

    monkeypatch.setattr(gpu.subprocess, "Popen", Impatient)
    passed, report = gpu.run_tests([str(tests)], tmp_path / "gpu.log", 0)
    assert not passed and report[-1] == "unfinished after 0 s"
    log = (tmp_path / "gpu.log").read_text()
    assert "test_hangs" in log and "== 43" in log
