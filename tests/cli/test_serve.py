"""The settings of merged runs reach the server, as flags and as variables."""

import pytest

import packwell as pw
from tests.formats.huggingface.small_bert import bert_folder
from tests.support.server import Server


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (("--max-models", 1, "--max-batch-tokens", 1), {}),
        ((), {"PACKWELL_MAX_MODELS": "1", "PACKWELL_MAX_BATCH_TOKENS": "1"}),
    ],
    ids=["flags", "variables"],
)
def test_the_limits_on_models_and_on_a_batch(tmp_path, flags, env):
    bert_folder(tmp_path / "spam", "SequenceClassification", ["ham", "spam"])
    with Server(tmp_path / "store", *flags, env=env) as server:
        server.client.push_model("spam", tmp_path / "spam")
        with pytest.raises(pw.TooLarge, match="past the limit of 1"):
            server.client.classify(["spam", "spam:1"], "a")
        server.client.classify("spam", ["a", "b", "c"])
        (statistics,) = server.http.get("/v2/models/spam/stats").json()["model_stats"]
        assert statistics["execution_count"] == 3
