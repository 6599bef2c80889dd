"""A shared stream is saved and resumed as one that is not shared."""

import json

import pytest
from stream_tools import Stateful, Stream, new_calls, read, shared, torchs

pytestmark = pytest.mark.lengthy

KEPT = {"persistent_workers": True}


def interrupted(loader, counts):
    """The state after so many batches of each pass."""
    for count in counts:
        batches = iter(loader)
        read(batches, count)
    return json.loads(json.dumps(loader.state_dict()))


def resumed(loader, state):
    loader.load_state_dict(state)
    with loader:
        return read(loader), read(loader)


@pytest.mark.parametrize("kind", [Stream, Stateful])
@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({}, [119]),
        ({}, [None, 71]),
        (KEPT, [None, 50]),
        (KEPT, [None]),
        (KEPT, [60, 1]),
    ],
)
def test_a_follower_resumes_as_a_loader_that_was_alone(tmp_path, kind, options, counts):
    dataset = kind(tmp_path)

    def alone():
        return shared(dataset, 10, share=None, **options)

    expected = resumed(alone(), interrupted(alone(), counts))
    with shared(dataset, **options) as leader:
        read(leader), read(leader)
        with shared(dataset, 10, **options) as follower:
            state = interrupted(follower, counts)
            assert follower.stats().hits > 400
        assert resumed(shared(dataset, 10, **options), state) == expected
    assert resumed(alone(), state) == expected


def test_a_resumed_job_reads_past_in_the_window(tmp_path):
    dataset = Stream(tmp_path)
    expected = read(torchs(dataset))
    state = interrupted(shared(dataset, share=None), [40])
    with shared(dataset) as leader, shared(dataset) as follower:
        read(leader), new_calls(tmp_path)
        follower.load_state_dict(state)
        assert read(follower) == expected[40:]
        assert new_calls(tmp_path) == 128


def test_jobs_that_resume_from_one_state_share(tmp_path):
    dataset = Stateful(tmp_path)
    state = interrupted(shared(dataset, share=None), [20])
    loaders = [shared(dataset), shared(dataset), shared(dataset, share=None)]
    for loader in loaders:
        loader.load_state_dict(state)
    assert read(loaders[0]) == read(loaders[1]) == read(loaders[2])
    assert loaders[1].stats().hits == 1200 - 20 * 16 - 128
