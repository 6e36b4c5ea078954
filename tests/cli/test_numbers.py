"""Options that take a number."""

import pytest
from cli.shell import command, error_of
from support import mlp, saved

from pt2kit.cli.options import byte_count


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("numbers") / "a.pt2"
    path.write_bytes(saved(mlp(), examples=True))
    return path


@pytest.mark.parametrize("subcommand", ["check", "compare"])
@pytest.mark.parametrize("text", ["0,001", "0,5", "1,5e-3", "0,01e-2", "float16=0,02"])
def test_a_tolerance_with_what_may_be_a_decimal_comma_is_refused(path, subcommand, text):
    assert "ambiguous" in error_of(subcommand, path, "--tolerance", text)


@pytest.mark.parametrize("text", ["0,0", "0,1e-5", "0,0.001", "0.0,1.0", "1e-3,1", "uint8=0,1.0"])
def test_a_pair_that_is_plainly_two_numbers_is_taken(path, text):
    assert "ok" in command("check", path, "--tolerance", text).out


@pytest.mark.parametrize("texts", [["-1"], ["inf"], ["0.1,nan"], ["1,2,3"], ["half=1", "half=2"]])
def test_a_tolerance_that_means_nothing_is_refused(path, texts):
    assert "olerance" in error_of("check", path, *(f"--tolerance={text}" for text in texts))


@pytest.mark.parametrize("text", ["1,000", "1.000", "1,5GB", "-1", "nan", "inf", "9" * 400])
def test_a_limit_that_is_no_whole_number_is_refused(path, text):
    assert "not a whole number" in error_of("verify", path, "--limit", f"members={text}")


def test_sizes_are_exact():
    sizes = ["4.1GB", "1.5 KiB", str(2**60 + 1)]
    assert list(map(byte_count, sizes)) == [4_100_000_000, 1536, 2**60 + 1]
