"""Our ModelConfig message parses and refuses just what tritonclient's does, in the same words."""

import random

import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import packwell as pw
from packwell.store.configuration import parsing
from packwell.wire.triton import model_config
from tests.store.configuration.fuzz_configs import JSON, TEXT, mutated


def outcomes(text, json_text):
    results = []
    for parse, content in [(parsing.parse_text, text.encode()), (parsing.parse_json, json_text)]:
        try:
            results.append(text_format.MessageToString(parse(content)))
        except pw.Error as error:
            results.append((type(error), str(error)))
    return results


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 3000), marks=pytest.mark.soak)], ids=len
)
def test_a_mutated_configuration_has_the_same_outcome_with_either_message(seeds):
    accepted = 0
    for seed in seeds:
        rng = random.Random(seed)
        texts = mutated(TEXT, rng), mutated(JSON, rng)
        ours = outcomes(*texts)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(model_config, "ModelConfig", model_config_pb2.ModelConfig)
            assert outcomes(*texts) == ours, seed
        accepted += sum(isinstance(outcome, str) for outcome in ours)
    assert len(seeds) / 10 < accepted < len(seeds) * 1.9
