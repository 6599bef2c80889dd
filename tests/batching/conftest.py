import pytest
from model_bench import Bench


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setenv("POTLUCK_DIR", str(tmp_path / "run"))
    bench = Bench(tmp_path)
    yield bench
    bench.tear_down()
