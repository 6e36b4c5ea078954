"""The fuzz targets still run, without atheris, on their seeds and on seeded changes to them."""

import random
import warnings

import pytest
from safety import specimens as s
from safety.fuzzing import mutate, seeds, targets

from pt2kit.errors import Pt2Error


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    for layout in s.LAYOUTS:
        (folder / f"{layout}.pt2").write_bytes(s.archive(layout))
    return sorted(folder.iterdir())


def _changed(data, rng):
    if rng.random() < 0.8 and (text := mutate.mutate_json(data, rng)):
        return text.encode()
    start = rng.randrange(len(data))
    return data[:start] + rng.randbytes(rng.randrange(2)) + data[start + rng.randrange(2) :]


@pytest.mark.parametrize("name", targets.TARGETS)
def test_a_target_returns_or_raises_our_error(name, archives):
    rng, found, accepted = random.Random(0), seeds.seeds(name, archives), []
    for data in (*found, *(_changed(rng.choice(found), rng) for _ in range(200))):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                targets.TARGETS[name](data)
                accepted.append(True)
            except Pt2Error:
                accepted.append(False)
    assert any(accepted) and not all(accepted)
