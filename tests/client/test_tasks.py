"""`pw.Client.classify` asks several models at once, and gives each one's own answer."""

import pytest

import packwell as pw
from tests.formats.huggingface.small_bert import bert_folder
from tests.support.server import Server


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    root = tmp_path_factory.mktemp("client")
    bert_folder(root / "spam", "SequenceClassification", ["ham", "spam"])
    bert_folder(root / "topic", "SequenceClassification", ["x", "y", "z"])
    bert_folder(root / "tagger", "TokenClassification", ["O", "B-X", "I-X"])
    with Server(root / "store") as server:
        for name in ("spam", "topic", "tagger"):
            server.client.push_model(name, root / name)
        yield server.client


@pytest.mark.parametrize("texts", ["a b", ["a b"], ["a b", "", "c"]])
@pytest.mark.parametrize("names", [["topic", "tagger", "spam:1"], ("spam",), ["spam", "spam"]])
def test_each_name_has_what_it_gives_alone(client, names, texts):
    answers = client.classify(names, texts)
    assert answers == {name: client.classify(name, texts) for name in names}
    assert list(answers) == list(dict.fromkeys(names))


def test_a_pair_and_the_options_hold_for_every_name(client):
    names, pair = ["spam", "topic"], ("a", "b")
    alone = {name: client.classify(name, [pair], raw_scores=True)[0] for name in names}
    assert client.classify(names, pair, raw_scores=True) == alone != client.classify(names, pair)


@pytest.mark.parametrize("names", [[], ["spam", 1], [["spam"]], None, b"spam"])
def test_what_is_no_list_of_names_is_refused(client, names):
    with pytest.raises(pw.InvalidParameter, match="must be a string or a list"):
        client.classify(names, "a")


def test_an_unknown_name_fails_the_whole_call(client):
    with pytest.raises(pw.NotFound, match="absent"):
        client.classify(["spam", "absent"], "a")
