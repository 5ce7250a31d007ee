"""Defines Triton's ModelConfig message, which a config.pbtxt holds.

Every field is here, even those that packwell ignores or refuses, so that any file that Triton takes
can be parsed. Their order is Triton's, because the parser's errors list them.
"""

from packwell.wire.triton.descriptors import Enums, Field, Messages, build_classes

FILE_NAME = "model_config.proto"

_MODEL: Messages = {
    "ModelConfig": [
        Field(1, "name", "string"),
        Field(2, "platform", "string"),
        Field(17, "backend", "string"),
        Field(25, "runtime", "string"),
        Field(3, "version_policy", "ModelVersionPolicy"),
        Field(4, "max_batch_size", "int32"),
        Field(5, "input", "list[ModelInput]"),
        Field(6, "output", "list[ModelOutput]"),
        Field(20, "batch_input", "list[BatchInput]"),
        Field(21, "batch_output", "list[BatchOutput]"),
        Field(12, "optimization", "ModelOptimizationPolicy"),
        Field(11, "dynamic_batching", "ModelDynamicBatching", oneof="scheduling_choice"),
        Field(13, "sequence_batching", "ModelSequenceBatching", oneof="scheduling_choice"),
        Field(15, "ensemble_scheduling", "ModelEnsembling", oneof="scheduling_choice"),
        Field(7, "instance_group", "list[ModelInstanceGroup]"),
        Field(8, "default_model_filename", "string"),
        Field(9, "cc_model_filenames", "map[string, string]"),
        Field(10, "metric_tags", "map[string, string]"),
        Field(14, "parameters", "map[string, ModelParameter]"),
        Field(16, "model_warmup", "list[ModelWarmup]"),
        Field(18, "model_operations", "ModelOperations"),
        Field(19, "model_transaction_policy", "ModelTransactionPolicy"),
        Field(23, "model_repository_agents", "ModelRepositoryAgents"),
        Field(24, "response_cache", "ModelResponseCache"),
        Field(26, "model_metrics", "ModelMetrics"),
    ],
    "ModelVersionPolicy": [
        Field(1, "latest", "Latest", oneof="policy_choice"),
        Field(2, "all", "All", oneof="policy_choice"),
        Field(3, "specific", "Specific", oneof="policy_choice"),
    ],
    "ModelVersionPolicy.Latest": [Field(1, "num_versions", "uint32")],
    "ModelVersionPolicy.All": [],
    "ModelVersionPolicy.Specific": [Field(1, "versions", "list[int64]")],
    "ModelWarmup": [
        Field(1, "name", "string"),
        Field(2, "batch_size", "uint32"),
        Field(3, "inputs", "map[string, Input]"),
        Field(4, "count", "uint32"),
    ],
    "ModelWarmup.Input": [
        Field(1, "data_type", "DataType"),
        Field(2, "dims", "list[int64]"),
        Field(3, "zero_data", "bool", oneof="input_data_type"),
        Field(4, "random_data", "bool", oneof="input_data_type"),
        Field(5, "input_data_file", "string", oneof="input_data_type"),
    ],
    "ModelParameter": [Field(1, "string_value", "string")],
    "ModelOperations": [Field(1, "op_library_filename", "list[string]")],
    "ModelTransactionPolicy": [Field(1, "decoupled", "bool")],
    "ModelRepositoryAgents": [Field(1, "agents", "list[Agent]")],
    "ModelRepositoryAgents.Agent": [
        Field(1, "name", "string"),
        Field(2, "parameters", "map[string, string]"),
    ],
    "ModelResponseCache": [Field(1, "enable", "bool")],
    "ModelMetrics": [Field(1, "metric_control", "list[MetricControl]")],
    "ModelMetrics.MetricControl": [
        Field(1, "metric_identifier", "MetricIdentifier"),
        Field(2, "histogram_options", "HistogramOptions", oneof="metric_options"),
    ],
    "ModelMetrics.MetricControl.MetricIdentifier": [Field(1, "family", "string")],
    "ModelMetrics.MetricControl.HistogramOptions": [Field(1, "buckets", "list[double]")],
}

_TENSORS: Messages = {
    "ModelInput": [
        Field(1, "name", "string"),
        Field(2, "data_type", "DataType"),
        Field(3, "format", "Format"),
        Field(4, "dims", "list[int64]"),
        Field(5, "reshape", "ModelTensorReshape"),
        Field(6, "is_shape_tensor", "bool"),
        Field(7, "allow_ragged_batch", "bool"),
        Field(8, "optional", "bool"),
        Field(9, "is_non_linear_format_io", "bool"),
    ],
    "ModelOutput": [
        Field(1, "name", "string"),
        Field(2, "data_type", "DataType"),
        Field(3, "dims", "list[int64]"),
        Field(5, "reshape", "ModelTensorReshape"),
        Field(4, "label_filename", "string"),
        Field(6, "is_shape_tensor", "bool"),
        Field(7, "is_non_linear_format_io", "bool"),
    ],
    "ModelTensorReshape": [Field(1, "shape", "list[int64]")],
    "BatchInput": [
        Field(1, "kind", "Kind"),
        Field(2, "target_name", "list[string]"),
        Field(3, "data_type", "DataType"),
        Field(4, "source_input", "list[string]"),
    ],
    "BatchOutput": [
        Field(1, "target_name", "list[string]"),
        Field(2, "kind", "Kind"),
        Field(3, "source_input", "list[string]"),
    ],
}

_SCHEDULING: Messages = {
    "ModelDynamicBatching": [
        Field(1, "preferred_batch_size", "list[int32]"),
        Field(2, "max_queue_delay_microseconds", "uint64"),
        Field(3, "preserve_ordering", "bool"),
        Field(4, "priority_levels", "uint64"),
        Field(5, "default_priority_level", "uint64"),
        Field(6, "default_queue_policy", "ModelQueuePolicy"),
        Field(7, "priority_queue_policy", "map[uint64, ModelQueuePolicy]"),
    ],
    "ModelQueuePolicy": [
        Field(1, "timeout_action", "TimeoutAction"),
        Field(2, "default_timeout_microseconds", "uint64"),
        Field(3, "allow_timeout_override", "bool"),
        Field(4, "max_queue_size", "uint32"),
    ],
    "ModelSequenceBatching": [
        Field(3, "direct", "StrategyDirect", oneof="strategy_choice"),
        Field(4, "oldest", "StrategyOldest", oneof="strategy_choice"),
        Field(1, "max_sequence_idle_microseconds", "uint64"),
        Field(2, "control_input", "list[ControlInput]"),
        Field(5, "state", "list[State]"),
        Field(6, "iterative_sequence", "bool"),
    ],
    "ModelSequenceBatching.StrategyDirect": [
        Field(1, "max_queue_delay_microseconds", "uint64"),
        Field(2, "minimum_slot_utilization", "float"),
    ],
    "ModelSequenceBatching.StrategyOldest": [
        Field(1, "max_candidate_sequences", "int32"),
        Field(2, "preferred_batch_size", "list[int32]"),
        Field(3, "max_queue_delay_microseconds", "uint64"),
        Field(4, "preserve_ordering", "bool"),
    ],
    "ModelSequenceBatching.ControlInput": [
        Field(1, "name", "string"),
        Field(2, "control", "list[Control]"),
    ],
    "ModelSequenceBatching.Control": [
        Field(1, "kind", "Kind"),
        Field(2, "int32_false_true", "list[int32]"),
        Field(3, "fp32_false_true", "list[float]"),
        Field(5, "bool_false_true", "list[bool]"),
        Field(4, "data_type", "DataType"),
    ],
    "ModelSequenceBatching.State": [
        Field(1, "input_name", "string"),
        Field(2, "output_name", "string"),
        Field(3, "data_type", "DataType"),
        Field(4, "dims", "list[int64]"),
        Field(5, "initial_state", "list[InitialState]"),
        Field(6, "use_same_buffer_for_input_output", "bool"),
        Field(7, "use_growable_memory", "bool"),
    ],
    "ModelSequenceBatching.InitialState": [
        Field(1, "data_type", "DataType"),
        Field(2, "dims", "list[int64]"),
        Field(3, "zero_data", "bool", oneof="state_data"),
        Field(4, "data_file", "string", oneof="state_data"),
        Field(5, "name", "string"),
    ],
    "ModelEnsembling": [
        Field(1, "step", "list[Step]"),
        Field(2, "max_inflight_requests", "uint32"),
    ],
    "ModelEnsembling.Step": [
        Field(1, "model_name", "string"),
        Field(2, "model_version", "int64"),
        Field(3, "input_map", "map[string, string]"),
        Field(4, "output_map", "map[string, string]"),
        Field(5, "model_namespace", "string"),
    ],
}

_DEVICES: Messages = {
    "ModelInstanceGroup": [
        Field(1, "name", "string"),
        Field(4, "kind", "Kind"),
        Field(2, "count", "int32"),
        Field(6, "rate_limiter", "ModelRateLimiter"),
        Field(3, "gpus", "list[int32]"),
        Field(8, "secondary_devices", "list[SecondaryDevice]"),
        Field(5, "profile", "list[string]"),
        Field(7, "passive", "bool"),
        Field(9, "host_policy", "string"),
    ],
    "ModelInstanceGroup.SecondaryDevice": [
        Field(1, "kind", "SecondaryDeviceKind"),
        Field(2, "device_id", "int64"),
    ],
    "ModelRateLimiter": [Field(1, "resources", "list[Resource]"), Field(2, "priority", "uint32")],
    "ModelRateLimiter.Resource": [
        Field(1, "name", "string"),
        Field(2, "global", "bool"),
        Field(3, "count", "uint32"),
    ],
    "ModelOptimizationPolicy": [
        Field(1, "graph", "Graph"),
        Field(2, "priority", "ModelPriority"),
        Field(3, "cuda", "Cuda"),
        Field(4, "execution_accelerators", "ExecutionAccelerators"),
        Field(5, "input_pinned_memory", "PinnedMemoryBuffer"),
        Field(6, "output_pinned_memory", "PinnedMemoryBuffer"),
        Field(7, "gather_kernel_buffer_threshold", "uint32"),
        Field(8, "eager_batching", "bool"),
    ],
    "ModelOptimizationPolicy.Graph": [Field(1, "level", "int32")],
    "ModelOptimizationPolicy.Cuda": [
        Field(1, "graphs", "bool"),
        Field(2, "busy_wait_events", "bool"),
        Field(3, "graph_spec", "list[GraphSpec]"),
        Field(4, "output_copy_stream", "bool"),
    ],
    "ModelOptimizationPolicy.Cuda.GraphSpec": [
        Field(1, "batch_size", "int32"),
        Field(2, "input", "map[string, Shape]"),
        Field(3, "graph_lower_bound", "LowerBound"),
    ],
    "ModelOptimizationPolicy.Cuda.GraphSpec.Shape": [Field(1, "dim", "list[int64]")],
    "ModelOptimizationPolicy.Cuda.GraphSpec.LowerBound": [
        Field(1, "batch_size", "int32"),
        Field(2, "input", "map[string, Shape]"),
    ],
    "ModelOptimizationPolicy.ExecutionAccelerators": [
        Field(1, "gpu_execution_accelerator", "list[Accelerator]"),
        Field(2, "cpu_execution_accelerator", "list[Accelerator]"),
    ],
    "ModelOptimizationPolicy.ExecutionAccelerators.Accelerator": [
        Field(1, "name", "string"),
        Field(2, "parameters", "map[string, string]"),
    ],
    "ModelOptimizationPolicy.PinnedMemoryBuffer": [Field(1, "enable", "bool")],
}

_ENUMS: Enums = {
    "DataType": [
        *("TYPE_INVALID", "TYPE_BOOL", "TYPE_UINT8", "TYPE_UINT16", "TYPE_UINT32", "TYPE_UINT64"),
        *("TYPE_INT8", "TYPE_INT16", "TYPE_INT32", "TYPE_INT64"),
        *("TYPE_FP16", "TYPE_FP32", "TYPE_FP64", "TYPE_STRING", "TYPE_BF16"),
    ],
    "ModelInput.Format": ["FORMAT_NONE", "FORMAT_NHWC", "FORMAT_NCHW"],
    "BatchInput.Kind": [
        "BATCH_ELEMENT_COUNT",
        "BATCH_ACCUMULATED_ELEMENT_COUNT",
        "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO",
        "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE",
        "BATCH_ITEM_SHAPE",
        "BATCH_ITEM_SHAPE_FLATTEN",
    ],
    "BatchOutput.Kind": ["BATCH_SCATTER_WITH_INPUT_SHAPE"],
    "ModelQueuePolicy.TimeoutAction": ["REJECT", "DELAY"],
    "ModelSequenceBatching.Control.Kind": [
        "CONTROL_SEQUENCE_START",
        "CONTROL_SEQUENCE_READY",
        "CONTROL_SEQUENCE_END",
        "CONTROL_SEQUENCE_CORRID",
    ],
    "ModelInstanceGroup.Kind": ["KIND_AUTO", "KIND_GPU", "KIND_CPU", "KIND_MODEL"],
    "ModelInstanceGroup.SecondaryDevice.SecondaryDeviceKind": ["KIND_NVDLA"],
    "ModelOptimizationPolicy.ModelPriority": ["PRIORITY_DEFAULT", "PRIORITY_MAX", "PRIORITY_MIN"],
}

CLASSES = build_classes(FILE_NAME, {**_MODEL, **_TENSORS, **_SCHEDULING, **_DEVICES}, _ENUMS)
ModelConfig = CLASSES["ModelConfig"]
