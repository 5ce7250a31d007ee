"""Defines the responses of Triton's gRPC service, which extends the Open Inference Protocol's.

Requests are not here. The server reads them in place, since protobuf would copy their tensors.
"""

from packwell.wire.triton import model_config
from packwell.wire.triton.descriptors import Field, Messages, build_classes

_MESSAGES: Messages = {
    "ServerLiveResponse": [Field(1, "live", "bool")],
    "ServerReadyResponse": [Field(1, "ready", "bool")],
    "ServerMetadataResponse": [
        Field(1, "name", "string"),
        Field(2, "version", "string"),
        Field(3, "extensions", "list[string]"),
    ],
    "ModelReadyResponse": [Field(1, "ready", "bool")],
    "ModelMetadataResponse": [
        Field(1, "name", "string"),
        Field(2, "versions", "list[string]"),
        Field(3, "platform", "string"),
        Field(4, "inputs", "list[TensorMetadata]"),
        Field(5, "outputs", "list[TensorMetadata]"),
    ],
    "ModelMetadataResponse.TensorMetadata": [
        Field(1, "name", "string"),
        Field(2, "datatype", "string"),
        Field(3, "shape", "list[int64]"),
    ],
    "ModelConfigResponse": [Field(1, "config", "ModelConfig")],
    "RepositoryIndexResponse": [Field(1, "models", "list[ModelIndex]")],
    "RepositoryIndexResponse.ModelIndex": [
        Field(1, "name", "string"),
        Field(2, "version", "string"),
        Field(3, "state", "string"),
        Field(4, "reason", "string"),
    ],
    # Inference
    "ModelInferResponse": [
        Field(1, "model_name", "string"),
        Field(2, "model_version", "string"),
        Field(3, "id", "string"),
        Field(4, "parameters", "map[string, InferParameter]"),
        Field(5, "outputs", "list[InferOutputTensor]"),
        Field(6, "raw_output_contents", "list[bytes]"),
    ],
    "ModelInferResponse.InferOutputTensor": [
        Field(1, "name", "string"),
        Field(2, "datatype", "string"),
        Field(3, "shape", "list[int64]"),
        Field(4, "parameters", "map[string, InferParameter]"),
        Field(5, "contents", "InferTensorContents"),
    ],
    "ModelStreamInferResponse": [
        Field(1, "error_message", "string"),
        Field(2, "infer_response", "ModelInferResponse"),
    ],
    "InferParameter": [
        Field(1, "bool_param", "bool", oneof="parameter_choice"),
        Field(2, "int64_param", "int64", oneof="parameter_choice"),
        Field(3, "string_param", "string", oneof="parameter_choice"),
        Field(4, "double_param", "double", oneof="parameter_choice"),
        Field(5, "uint64_param", "uint64", oneof="parameter_choice"),
    ],
    "InferTensorContents": [
        Field(1, "bool_contents", "list[bool]"),
        Field(2, "int_contents", "list[int32]"),
        Field(3, "int64_contents", "list[int64]"),
        Field(4, "uint_contents", "list[uint32]"),
        Field(5, "uint64_contents", "list[uint64]"),
        Field(6, "fp32_contents", "list[float]"),
        Field(7, "fp64_contents", "list[double]"),
        Field(8, "bytes_contents", "list[bytes]"),
    ],
    # Statistics
    "ModelStatisticsResponse": [Field(1, "model_stats", "list[ModelStatistics]")],
    "ModelStatistics": [
        Field(1, "name", "string"),
        Field(2, "version", "string"),
        Field(3, "last_inference", "uint64"),
        Field(4, "inference_count", "uint64"),
        Field(5, "execution_count", "uint64"),
        Field(6, "inference_stats", "InferStatistics"),
        Field(7, "batch_stats", "list[InferBatchStatistics]"),
        Field(8, "memory_usage", "list[MemoryUsage]"),
        Field(9, "response_stats", "map[string, InferResponseStatistics]"),
    ],
    "InferStatistics": [
        Field(1, "success", "StatisticDuration"),
        Field(2, "fail", "StatisticDuration"),
        Field(3, "queue", "StatisticDuration"),
        Field(4, "compute_input", "StatisticDuration"),
        Field(5, "compute_infer", "StatisticDuration"),
        Field(6, "compute_output", "StatisticDuration"),
        Field(7, "cache_hit", "StatisticDuration"),
        Field(8, "cache_miss", "StatisticDuration"),
    ],
    "InferBatchStatistics": [
        Field(1, "batch_size", "uint64"),
        Field(2, "compute_input", "StatisticDuration"),
        Field(3, "compute_infer", "StatisticDuration"),
        Field(4, "compute_output", "StatisticDuration"),
    ],
    "InferResponseStatistics": [
        Field(1, "compute_infer", "StatisticDuration"),
        Field(2, "compute_output", "StatisticDuration"),
        Field(3, "success", "StatisticDuration"),
        Field(4, "fail", "StatisticDuration"),
        Field(5, "empty_response", "StatisticDuration"),
        Field(6, "cancel", "StatisticDuration"),
    ],
    "StatisticDuration": [Field(1, "count", "uint64"), Field(2, "ns", "uint64")],
    "MemoryUsage": [
        Field(1, "type", "string"),
        Field(2, "id", "int64"),
        Field(3, "byte_size", "uint64"),
    ],
}

CLASSES = build_classes("grpc_service.proto", _MESSAGES, {}, imports=[model_config.FILE_NAME])
ServerLiveResponse = CLASSES["ServerLiveResponse"]
ServerReadyResponse = CLASSES["ServerReadyResponse"]
ServerMetadataResponse = CLASSES["ServerMetadataResponse"]
ModelReadyResponse = CLASSES["ModelReadyResponse"]
ModelMetadataResponse = CLASSES["ModelMetadataResponse"]
ModelConfigResponse = CLASSES["ModelConfigResponse"]
RepositoryIndexResponse = CLASSES["RepositoryIndexResponse"]
ModelInferResponse = CLASSES["ModelInferResponse"]
ModelStreamInferResponse = CLASSES["ModelStreamInferResponse"]
ModelStatisticsResponse = CLASSES["ModelStatisticsResponse"]
