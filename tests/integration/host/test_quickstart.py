"""`make quickstart`, which makes a world of its own."""

from tests.lab import REPOSITORY, quickstart


def test_it_prints_what_the_readme_shows(capsys):
    assert quickstart.main() == 0
    table = "\n".join(line.rstrip() for line in capsys.readouterr().out.splitlines()).strip("\n")
    assert table in (REPOSITORY / "README.md").read_text(), table
