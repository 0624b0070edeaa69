"""What a host makes of a folder: names, projectors, each model's flags, and changes."""

import os

import pytest

from kvrelay_cli.host import layout
from kvrelay_cli.host.folder import QUIET_S, Folder


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def offers(folder, files, **defaults):
    fill(folder, files)
    return Folder(folder, defaults).scan(0).offers


@pytest.mark.parametrize(
    ("filenames", "projectors"),
    [
        ("a.gguf b.GGUF notes.txt a.gguf.part imatrix.gguf", {"a": None, "b": None}),
        ("x/Q8_0/big-00002-of-00002.gguf x/Q8_0/big-00001-of-00002.gguf x/mmproj.gguf", {"big": "x/mmproj.gguf"}),
        ("a.gguf g/g-Q8_0.gguf g/mmproj-F32.gguf g/mmproj-F16.gguf", {"a": None, "g-Q8_0": "g/mmproj-F16.gguf"}),
        (
            "g-4b-Q4_0.gguf g-1b-Q4_0.gguf mmproj-g-4b-f16.gguf",
            {"g-4b-Q4_0": "mmproj-g-4b-f16.gguf", "g-1b-Q4_0": None},
        ),
        ("g.Q8_0.gguf g.mmproj-f16.gguf b.gguf", {"g.Q8_0": "g.mmproj-f16.gguf", "b": None}),
        ("g-Q4_0.gguf g-Q8_0.gguf mmproj-model-f16.gguf", dict.fromkeys(["g-Q4_0", "g-Q8_0"], "mmproj-model-f16.gguf")),
        ("a.gguf b.gguf mmproj-F16.gguf", {"a": None, "b": None}),
        ("a.gguf mmproj-other-F16.gguf", {"a": None}),
    ],
)
def test_models_and_their_projectors(filenames, projectors):
    assert {name: entry.projector for name, entry in layout.entries(filenames.split()).items()} == projectors


@pytest.mark.parametrize("name", ["big.v2.toml", "big.v2.TOML", "big.v2-00001-of-00002.toml"])
def test_a_split_model_has_its_flags_under_its_stem_or_its_first_part(tmp_path, name):
    parts = {f"big.v2-0000{number}-of-00002.gguf": "GGUF" for number in (1, 2)}
    (offer,) = offers(tmp_path, {**parts, name: "ctx = 9"}, ctx=1, slots=2).values()
    assert (offer.name, offer.flags, offer.size_bytes, offer.refusal) == ("big.v2", {"ctx": "9", "slots": 2}, 8, "")


def test_paths_start_from_the_models_folder_and_an_adapter_is_no_model(tmp_path):
    text = "\ufefflora = ['style.gguf']\r\nchat-template = 'a.jinja'\r\nspeculate = 'draft:../b.gguf'\r\nalias = 'x,y'"
    found = offers(tmp_path, {"s/a.gguf": "GGUF", "s/style.gguf": "GGUF", "b.gguf": "GGUF", "s/a.toml": text})
    assert (set(found), found["a"].aliases) == ({"a", "b"}, ("x", "y"))
    assert found["a"].flags == {
        "lora": [f"{tmp_path}/s/style.gguf"],
        "chat_template": f"{tmp_path}/s/a.jinja",
        "speculate": f"draft:{tmp_path}/s/../b.gguf",
    }


@pytest.mark.parametrize(
    ("files", "refusal"),
    [
        ({"a.toml": "ctx = 9\n\nslots = 0"}, "a.toml: slots: 0 is not in the range 1<=x<=255. (line 3)"),
        ({"a.toml": "# mine\nn-cpu-meo = 1"}, "did you mean 'n-cpu-moe'? (line 2)"),
        ({"a.toml": "ctx = 9\nlisten = '0.0.0.0:1'"}, "'listen' cannot be set for one model (line 2)"),
        ({"a.toml": "model = '/other.gguf'"}, "'model' cannot be set for one model (line 1)"),
        ({"a.toml": "[a]\nctx = 9"}, "put every key at the top (line 1)"),
        ({"a.toml": "ctx = 9\nslots: 1"}, "line 2"),
        ({"a.toml": "ctx = 9".encode("utf-16")}, "in UTF-8"),
        ({"a.toml": 'mmproj = "x\\u0000"'}, "a.toml"),
        ({"a.toml": "lora = 'style.gguf'"}, "style.gguf does not exist"),
        ({"a.toml": "alias = 'good'"}, "the alias 'good' is a name of the model good"),
        ({"a.toml": "", "a.gguf.toml": ""}, "both hold its flags"),
        ({"a.gguf": "version https://git-lfs"}, "Git LFS pointer"),
        ({"sub/a.gguf": "GGUF"}, "a.gguf and sub/a.gguf have the same name"),
    ],
)
def test_a_bad_model_is_refused_and_harms_no_other(tmp_path, files, refusal):
    found = offers(tmp_path, {"a.gguf": "GGUF", "good.gguf": "GGUF", **files})
    assert refusal in found["a"].refusal
    assert found["good"].refusal == ""


def test_odd_files_hold_nothing_up(tmp_path):
    for name in ("pipe.gguf", "a.toml"):
        os.mkfifo(tmp_path / name)
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "gone.gguf").symlink_to("nowhere")
    names = ["a.gguf", "x,y.gguf", "._a.gguf", ".cache/b.gguf", "new\nline.gguf", "p-00001-of-00002.gguf"]
    found = offers(tmp_path, dict.fromkeys(names, "GGUF"))
    causes = {"pipe": "regular", "a": "regular", "gone": "not exist", "x,y": "comma", "p": "part 2 of 2 is missing"}
    assert {name: causes[name] in offer.refusal for name, offer in found.items()} == dict.fromkeys(causes, True)


def test_a_change_counts_once_the_files_stand_still(tmp_path):
    fill(tmp_path, {"old.gguf": "GGUF"})
    folder = Folder(tmp_path, {})
    folder.scan(0)
    (tmp_path / "old.gguf").unlink()
    for second in range(1, 4):
        fill(tmp_path, {"new.gguf": "GGUF" * second})
        assert "new" not in folder.scan(second * QUIET_S).offers
    listing = folder.scan(4 * QUIET_S)
    assert (set(listing.offers), listing.unsettled) == ({"new"}, set())


def test_only_a_change_that_a_worker_would_notice_is_a_new_version(tmp_path):
    def version(files):
        return offers(tmp_path, files)["a"].version

    first = version({"a.gguf": "GGUF", "a.toml": "chat-template = 'a.jinja'", "a.jinja": "{{ 1 }}"})
    (tmp_path / ".kept").hardlink_to(tmp_path / "a.gguf")
    assert version({"a.toml": "# why\nchat_template = 'a.jinja'\nalias = 'x'"}) == first
    assert first != version({"a.jinja": "{{ 12 }}"}) != version({"a.toml": "ctx = 9"}) != version({"a.gguf": "GGUF2"})


def test_a_mistake_in_its_flags_leaves_a_model_as_it_was(tmp_path):
    text = "alias = 'chat'\nlora = 'style.gguf'\nrole = 'decode'"
    fill(tmp_path, {"a.gguf": "GGUF", "style.gguf": "GGUF", "a.toml": text})
    folder = Folder(tmp_path, {"role": "both"})
    before = folder.scan(0).offers["a"]
    # An editor empties the file before it writes.
    for now_s, saved in enumerate(["", f"{text}\nslot = 2"]):
        fill(tmp_path, {"a.toml": saved})
        folder.scan(now_s * QUIET_S / 2)
    (after,) = folder.scan(2 * QUIET_S).offers.values()
    assert "there is no flag 'slot'" in after.refusal
    assert (after.aliases, after.version) == (("chat",), before.version)


def test_an_alias_that_two_models_claim_stays_with_the_one_that_had_it(tmp_path):
    def told(listing):
        return {name: (offer.aliases, offer.refusal) for name, offer in listing.offers.items()}

    def after(files, now_s):
        fill(tmp_path, files)
        folder.scan(now_s)
        return told(folder.scan(now_s + QUIET_S))

    folder, refusal = Folder(tmp_path, {}), "{}.toml: the alias 'chat' is a name of the model {}".format
    after({"a.gguf": "GGUF", "b.gguf": "GGUF", "b.toml": "alias = 'chat'"}, 0)
    assert after({"a.toml": "alias = 'chat,own'"}, 10) == {"a": (("own",), refusal("a", "b")), "b": (("chat",), "")}
    # A host that starts now cannot know, and does not guess.
    assert told(Folder(tmp_path, {}).scan(0)) == {"a": (("own",), refusal("a", "b")), "b": ((), refusal("b", "a"))}
    assert after({"b.toml": ""}, 20) == {"a": (("chat", "own"), ""), "b": ((), "")}
