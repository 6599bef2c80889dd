"""The cache around the libraries that scripts use."""

import albumentations
import numpy as np
import pandas
import pytest
import regex
import tokenizers
import transformers

import potluck
from forked import together
from potluck._cache.identity import Identity

pytestmark = pytest.mark.slow


def test_monai_hits_in_another_job_and_inverts_what_it_gets(monai, tmp_path):
    rows = [{"image": str(tmp_path / f"{number}.npy")} for number in range(3)]
    for number, row in enumerate(rows):
        np.save(row["image"], np.full((1, 4, 4), number, np.float32))

    def job(*_):
        steps = monai.transforms
        # Each job's transforms lie at other addresses.
        earlier = [steps.SpatialPadd("image", 9) for _ in range(50 * len(hits))]
        transform = steps.Compose(
            [
                steps.LoadImaged("image"),
                steps.Resized("image", (6, 6)),
                steps.SpatialPadd("image", 9),
            ]
        )
        cached = potluck.cache(monai.data.Dataset(rows, transform), version="1")
        shapes = {transform.inverse(cached[index])["image"].shape for index in range(3)}
        assert shapes == {(1, 4, 4)} and len(earlier) == 50 * len(hits)
        return cached.stats().hits

    hits = []
    for _ in range(2):
        hits += together(job, 1)
    assert hits == [0, 3]


def test_a_job_that_extends_its_tokenizer_stores_no_wrong_ids():
    def make():
        model = tokenizers.models.WordLevel({"?": 0, "old": 1}, "?")
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(model)
        )
        return tokenizer, potluck.cache(lambda text: tokenizer(text)["input_ids"], version="1")

    tokenizer, ids = make()
    assert [ids("old"), ids("first"), ids("old")] == [[1], [0], [1]]
    tokenizer.add_tokens(["first", "second"])
    assert [ids("second"), ids("first")] == [[3], [2]]
    _, ids = make()
    assert [ids("second"), ids("first"), ids("old")] == [[0], [0], [1]] and ids.stats().hits


def test_a_pattern_of_regex_hits_in_another_job():
    def job(*_):
        pattern = regex.compile(r"[\p{L}a-f0-9]+")
        cached = potluck.cache(lambda text: pattern.findall(text))
        return cached("a b"), cached.stats().hits

    assert together(job, 1) + together(job, 1) == [(["a", "b"], 0), (["a", "b"], 1)]


def test_a_data_frame_that_is_edited_between_epochs_arrives():
    frame = pandas.DataFrame({"label": np.zeros(1000, int), "name": ["a"] * 1000})
    cached = potluck.cache(lambda index: int(frame.label[index]), version="1")
    assert [sum(map(cached, range(50))) for _ in range(2)] == [0, 0] and cached.stats().hits >= 49
    frame.loc[30, "label"] = 1
    assert sum(map(cached, range(50))) == 1


READS_OF_A_FRAME = {
    "iloc": (lambda it: it, lambda it, at: it.iloc[at]["label"]),
    "column": (lambda it: it, lambda it, at: it["label"][at]),
    "by name": (lambda it: it.set_index("name"), lambda it, at: it.loc[f"row {at}"].label),
    "series": (lambda it: it.label, lambda it, at: it[at : at + 1].sum()),
    "groups": (lambda it: it.groupby("label"), lambda it, at: it.get_group(at).label.sum()),
}


@pytest.mark.parametrize(("make", "read"), READS_OF_A_FRAME.values(), ids=READS_OF_A_FRAME)
def test_reading_a_data_frame_does_not_look_like_a_change(make, read, monkeypatch):
    looks, look = [], Identity.look_again
    monkeypatch.setattr(Identity, "look_again", lambda *given: looks.append(1) or look(*given))
    table = make(pandas.DataFrame({"label": range(500), "name": [f"row {n}" for n in range(500)]}))
    cached = potluck.cache(lambda index: read(table, index), version="1")
    assert list(map(cached, range(50))) == list(range(50)) and len(looks) <= 3


def test_a_column_that_is_replaced_shows_at_the_next_call():
    frame = pandas.DataFrame({"label": np.zeros(1000, int), "name": ["a"] * 1000})
    first, second = (potluck.cache(lambda at: int(frame.label[at]), version="1") for _ in "12")
    assert [first(0), first(1), first(2), second(1), second.stats().hits] == [0, 0, 0, 0, 1]
    frame["label"] = 1
    assert second(2) == 1


def test_albumentations_tosses_a_coin_for_every_recipe_unless_that_is_forced():
    recipe = albumentations.Compose([albumentations.Resize(4, 4), albumentations.Normalize()])

    @potluck.cache
    def prepare(shade, is_forced):
        return recipe(image=np.full((8, 8, 3), shade, np.uint8), force_apply=is_forced)["image"]

    with pytest.warns(UserWarning, match="takes random numbers"):
        expected = np.stack([prepare(shade, False) for shade in range(5)])
    for _ in range(2):
        assert (np.stack([prepare(shade, True) for shade in range(5)]) == expected).all()
    assert prepare.stats().hits == 5
