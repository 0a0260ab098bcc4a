from pgjax.cli.problems import problems
from pgjax.problems import catalogue


def test_every_name_is_listed_whole(capsys):
    problems()
    words = capsys.readouterr().out.replace(",", " ").replace(".", " ").split()
    assert {*catalogue.BUILT_IN, *catalogue.GYMNASIUM_TABLES} <= set(words)
