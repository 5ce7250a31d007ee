"""Our tables of Triton's messages say what tritonclient's generated code says."""

import os
import subprocess
import sys

import pytest
from tritonclient.grpc import service_pb2

from packwell.wire.triton import grpc_service, model_config

CLASSES = model_config.CLASSES | grpc_service.CLASSES


def describe(message):
    """Return all that a parser or a writer reads of each field, in the fields' order."""
    return [
        {
            "name": field.full_name,
            "json_name": field.json_name,
            "number": field.number,
            "type": field.type,
            "is_repeated": field.is_repeated,
            "is_packed": field.is_packed,
            "has_presence": field.has_presence,
            "oneof": field.containing_oneof and field.containing_oneof.name,
            "enum": field.enum_type and describe_enum(field.enum_type),
            "is_map": field.message_type and field.message_type.GetOptions().map_entry,
            "message": field.message_type and describe(field.message_type),
        }
        for field in message.fields
    ]


def describe_enum(enum):
    return enum.full_name, [(value.name, value.number) for value in enum.values]


@pytest.mark.parametrize("name", CLASSES)
def test_a_message_has_the_fields_that_tritons_has(name):
    ours = CLASSES[name].DESCRIPTOR
    tritons = service_pb2.DESCRIPTOR.pool.FindMessageTypeByName(f"inference.{name}")
    assert ours is not tritons
    assert describe(ours) == describe(tritons)


@pytest.mark.parametrize("implementation", ["upb", "python"])
def test_tritonclient_can_be_imported_afterwards_and_reads_what_we_write(implementation):
    script = """
import sys
from packwell.wire.triton.grpc_service import ModelConfigResponse
assert not {"grpc", "tritonclient"} & set(sys.modules)
from tritonclient.grpc import service_pb2
config = {"input": [{"data_type": "TYPE_FP32", "dims": [-1, 3]}], "metric_tags": {"a": "b"}}
written = ModelConfigResponse(config=config).SerializeToString()
assert written == service_pb2.ModelConfigResponse(config=config).SerializeToString()
"""
    environment = os.environ | {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": implementation}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
