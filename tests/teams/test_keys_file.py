"""The keys file: what it means, and how a bad one is refused."""

import pytest

from kvrelay import ConfigurationError
from kvrelay_common.keys import Key, read_keys
from kvrelay_common.security import Security
from kvrelay_coordinator.core.lifecycle.bucket import Bucket

SECRET = "sk-51d0c77e"
GOOD = f"""
[search]  # the search team
key = ["{SECRET}", " next "]
priority = -1
models = [
    "a",
    "b, c",
]
max_running = 4
max-tokens = 1_000
tokens-per-minute = 60000
private-cache = true

["ann@example.com"]
key = 'other'
"""
N_GOOD = GOOD.count("\n")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_a_file_means_the_same_however_it_is_saved(tmp_path, encoding, newline):
    (path := tmp_path / "keys.toml").write_text(GOOD, encoding, newline=newline)
    search = Key("search", -1, frozenset("abc"), 4, 1000, 60000, private_cache=True)
    assert read_keys(path, {}) == {SECRET: search, "next": search, "other": Key("ann@example.com", priority=0)}


@pytest.mark.parametrize(
    ("added", "line", "cause"),
    [
        (f"{SECRET}2", 1, "not TOML"),
        (f"[b]\nkey = {SECRET}2", 2, "not TOML"),
        (f'[b]\nkey = "{SECRET}2', 2, "not TOML"),
        (f'[b]\n{SECRET}2 = "key"', 2, "no such setting"),
        (f"[{SECRET}2]\n[{SECRET}2]", 2, "twice"),
        (f"[{SECRET}2]\npriority = 1", 1, "needs a line key"),
        (f'[{SECRET}2]\nkey = "{SECRET}2"', 2, "also a name"),
        (f'[b]\nkey = "{SECRET}"', 2, "an earlier name"),
        (f'[b]\nkey = "{SECRET} 2"', 2, "without spaces"),
        (f'[b]\nkey = "{SECRET}2,x"', 2, "comma"),
        ('[b]\nkey = "token"', 2, "the cluster token"),
        ('[b]\nkey = "plain"', 2, "--api-key"),
        ('[b]\nkey = ""', 2, "empty"),
        ('[operator]\nkey = "x"', 1, "reserved"),
        ('["a b"]\nkey = "x"', 1, "a name has"),
        ('[a.b]\nkey = "x"', 1, "in quotes"),
        ('[[b]]\nkey = "x"', 1, "each key is a table"),
        ("max-runing = 1", 1, "did you mean max-running?"),
        ("max-running = 0", 1, "from 1 to"),
        ("max-running = true", 1, "whole number"),
        (f'max-tokens = "{SECRET}"', 1, "without quotes"),
        ("max-tokens = 1\nmax_tokens = 2", 2, "twice"),
        ("\nmodels = [\n]", 2, "empty"),
        ('models = ","', 1, "empty"),
        ('private-cache = "no"', 1, "true or false"),
        ("priority\u00a0= 1", 1, "no-break space"),
        ("models = \u201ca\u201d", 1, "double quotation mark"),
        ("# caf\udce9", 1, "UTF-8"),
    ],
)
def test_a_bad_file_is_refused_by_line_and_never_quoted(tmp_path, added, line, cause):
    (path := tmp_path / "keys.toml").write_text(GOOD + added, "utf-8", "surrogateescape")
    with pytest.raises(ConfigurationError, match=rf"keys.toml, line {N_GOOD + line}\b") as raised:
        Security(keys=path, cluster_token="token", api_key="plain")
    assert cause in raised.value.message
    assert SECRET not in raised.value.message


def test_a_file_without_keys_does_not_open_the_server(tmp_path):
    (path := tmp_path / "keys.toml").write_text("# none yet\n")
    with pytest.raises(ConfigurationError, match="there is no key in"):
        Security(keys=path)


def test_a_bucket_leaks_evenly_keeps_a_debt_and_saves_nothing_up():
    bucket = Bucket()
    bucket.settle(600, 0, now_s=1000)
    assert (bucket.wait_s(600, 600), bucket.wait_s(600, 610)) == (0, 1)
    bucket.settle(600, 6000, now_s=1600)  # a long answer at the rate of the limit
    assert bucket.used_tokens == 0
    bucket.settle(600, 1000, now_s=1610)
    assert bucket.wait_s(600, 100) == 40
    assert bucket.wait_s(6000, 100) == 0
