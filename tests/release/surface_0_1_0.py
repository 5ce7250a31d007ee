"""What the user docs of release 0.1.0 (commit 3b4fd69) show, which later releases must keep.

A line goes only with an upgrade step in CHANGELOG.md. `Blueprint.from_onnx(path, fuse=False)` went
that way, and is `pw.Model(path, fuse=False)`. `test_surface.py` makes the objects named here.
"""

from pathlib import Path

MIB, GIB = 1 << 20, 1 << 30

# Each callable with its documented parameters. `...` stands for a default that the docs leave out.
_FILTER = "weights, bias=None, stride=1, dilation=1, padding=0, groups=1, *, cache=..."
_POOLING = "pool_size, stride=..., dilation=1, padding=0, ceil_mode=False"
SIGNATURES = {
    "pw.Deconvolution2D": _FILTER,
    "pw.Convolution2D": _FILTER,
    "pw.FullyConnected": "weights, bias=None, *, cache=...",
    "pw.MaxPooling2D": _POOLING,
    "pw.AveragePooling2D": _POOLING,
    "pw.ArgmaxPooling2D": "pool_size, padding=0",
    "pw.Unpooling2D": "pool_size, padding=0",
    "pw.ResizeBilinear2D": "mode='half_pixel', layout='nhwc'",
    "operator": "x, /, *, out=...",
    "operator.setup": "shape, /, *, pool=..., budget=...",
    "plan.run": "x, /, *, out=...",
    "pw.ThreadPool": "threads, /",
    "pw.Budget": "bytes=..., multiply_adds=...",
    "pw.WeightsCache": "path=..., *, max_bytes=..., scratch=...",
    "cache.finalize": "kind",
    "cache.set_max_bytes": "n, /",
    **{f"cache.{name}": "" for name in ("stats", "prune", "unused", "entries", "verify")},
    "pw.Model": "source, *, adapter=..., cache=..., pool=..., target=..., fuse=...",
    "model.run": "inputs, outputs=None, *, budget=None",
    "model.plan": "inputs",
    "pw.Client": "url, token=None",
    "client.create_operator": "name, type, weights, /",
    "client.setup": "name, shape, /",
    "client.run": "name, input, /",
    "client.push_model": "name, path, /",
    "client.push_adapter": "name, folder, /, *, base=...",
    "client.infer": "name, inputs, /",
    "client.model": "name, /",
    "client.models": "",
    "client.cache": "",
    "store.Store": "path, /",
    "opened_store.put_operator": "name, type, parameters, tensors, /",
    "opened_store.get": "name, /",
    "opened_store.onnx_file": "name",
    "server.create_app": "settings, /, *, refuse_changes=...",
    "server.Settings": "*, store=...",
    "ray_serve.build": "arguments, /",
}

CACHE_FIELDS = """state hits misses rejected entries bytes bytes_saved bytes_saved_total max_bytes
    restored rebuilt"""
ATTRIBUTES = {
    "plan": "output_shape path",
    "cache.stats()": CACHE_FIELDS,
    "model": "inputs outputs entries tables absent_modules defaults rare_path",
    "model.entries[0]": "key hit nbytes",
    "client": """operator operators delete_operator delete_model load unload create_cache caches
        entries finalize prune delete_cache ready metrics __enter__""",
    "opened_store": "__enter__",
    "opened_store.get('up')": "runner",
}

# Each operator's type in HTTP, and the parameters that its signature does not name.
_IMAGE = "dtype input_pixel_stride output_pixel_stride"
_CLAMP = "output_min output_max"
_QUANTIZED = """input_scale weights_scale output_scale input_zero_point weights_zero_point
    output_zero_point"""
OPERATORS = {
    "Deconvolution2D": ("deconvolution2d", f"{_IMAGE} {_CLAMP} {_QUANTIZED} adjustment"),
    "Convolution2D": ("convolution2d", f"{_IMAGE} {_CLAMP} {_QUANTIZED}"),
    "FullyConnected": ("fully_connected", f"{_IMAGE} {_CLAMP} {_QUANTIZED}"),
    "MaxPooling2D": ("max_pooling2d", f"{_IMAGE} {_CLAMP} channels"),
    "AveragePooling2D": (
        "average_pooling2d",
        f"{_IMAGE} {_CLAMP} channels count_include_pad input_zero_point",
    ),
    "ArgmaxPooling2D": ("argmax_pooling2d", f"{_IMAGE} channels"),
    "Unpooling2D": ("unpooling2d", f"{_IMAGE} channels output_zero_point"),
    "ResizeBilinear2D": ("resize_bilinear2d", f"{_IMAGE} channels output_size"),
}

# Each error's code and HTTP status.
ERRORS = {
    "InvalidParameter": ("invalid_parameter", 400),
    "Unauthorized": ("unauthorized", 401),
    "Forbidden": ("forbidden", 403),
    "NotFound": ("not_found", 404),
    "InvalidState": ("invalid_state", 409),
    "AlreadyExists": ("already_exists", 412),
    "TooLarge": ("too_large", 413),
    "UnsupportedParameter": ("unsupported_parameter", 422),
    "Error": ("internal", 500),
    "Overloaded": ("overloaded", 503),
    "TimedOut": ("timed_out", 503),
    "Unavailable": ("unavailable", 503),
    "StorageFull": ("storage_full", 507),
}

# The flags of `serve`, with their defaults. Each is a field of `Settings` too.
SETTINGS = {
    "--store": Path("packwell-store"),
    "--models": None,
    "--host": "127.0.0.1",
    "--port": 8080,
    "--grpc-port": None,
    "--workers": 1,
    "--threads": None,
    "--read-only": False,
    "--scratch": None,
    "--memory-budget": None,
    "--max-model-series": 1000,
    "--token": None,
    "--admin-token": None,
    "--shutdown-delay": 0,
    "--drain-timeout": 30,
    "--log-level": "info",
    "--max-request-bytes": 256 * MIB,
    "--max-json-bytes": 64 * MIB,
    "--max-model-bytes": 2 * GIB,
    "--max-run-bytes": GIB,
    "--max-multiply-adds": 10**13,
    "--max-loop-iterations": 10**6,
    "--max-queue": 64,
    "--max-queue-bytes": 2 * GIB,
    "--max-plans": 256,
    "--max-connections": 10_000,
    "--idle-timeout": 75,
    "--header-timeout": 10,
    "--body-timeout": 60,
    "--send-timeout": 30,
}

# Every command also has --json, and every flag has its PACKWELL_* variable.
COMMANDS = {
    "serve": " ".join(SETTINGS),
    "demo": "",
    "push": "--cache --version --create-only --base --base-version --url --token",
    "infer": "--output --version --url --token",
    "inspect": "",
    "pack": "--store --models --finalize --target",
    "cache list": "--store --read-only",
    "cache verify": "--store --read-only",
    "cache prune": "--store",
    "cache finalize": "--store --kind",
}

_PAGE = "limit after"
_SEARCH = "search offset limit"
_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
# Each route with the parameters of its query.
ROUTES = {
    "PUT /api/v1/operators/{name}": "",
    "POST /api/v1/operators/{name}/setup": "",
    "POST /api/v1/operators/{name}/run": "",
    "GET /api/v1/operators": _PAGE,
    "GET /api/v1/operators/{name}": "",
    "DELETE /api/v1/operators/{name}": "",
    "PUT /api/v1/models/{name}": "cache version base base_version",
    "GET /api/v1/models": _PAGE,
    "GET /api/v1/models/{name}": "version",
    "DELETE /api/v1/models/{name}": "version",
    "POST /api/v1/parts/missing": "",
    "PUT /api/v1/caches/{name}": "",
    "GET /api/v1/caches": "",
    "GET /api/v1/caches/{name}": "",
    "DELETE /api/v1/caches/{name}": "",
    "GET /api/v1/caches/{name}/entries": _PAGE,
    "POST /api/v1/caches/{name}/finalize": "",
    "POST /api/v1/caches/{name}/prune": "",
    "GET /api/v1/overview": "",
    "GET /api/v1/registrations": f"{_SEARCH} sort",
    "GET /api/v1/families": _SEARCH,
    "GET /api/v1/families/{name}": f"{_SEARCH} version",
    "GET /v2": "",
    "GET /v2/health/live": "",
    "GET /v2/health/ready": "",
    **{
        f"GET {path}{end}": ""
        for path in _MODEL_PATHS
        for end in ("", "/ready", "/config", "/stats")
    },
    **{f"POST {path}/infer": "output" for path in _MODEL_PATHS},
    "GET /v2/models/stats": _PAGE,
    "POST /v2/repository/index": _PAGE,
    "POST /v2/repository/models/{name}/load": "",
    "POST /v2/repository/models/{name}/unload": "",
}
PAGES = ["/", "/docs", "/openapi.json", "/metrics"]

GRPC_METHODS = {
    "inference.GRPCInferenceService": """ServerLive ServerReady ServerMetadata ModelReady
        ModelMetadata ModelConfig ModelStatistics ModelInfer ModelStreamInfer RepositoryIndex
        RepositoryModelLoad RepositoryModelUnload""",
    "grpc.health.v1.Health": "Check Watch",
}

# The fields of the JSON that these calls of `pw.Client` pass on from the server.
ANSWERS = {
    "client.operator('up')['cache']": "name key hit bytes",
    "client.setup('up', (1, 1, 2, 1))": "outputs path",
    "client.push_model('net', onnx_file)": "cache rare_path bytes_sent",
    "client.model('net')['cache']": "name hits misses bytes bytes_shared",
    "client.model('tuned')['adapter']": "base base_version absent_modules",
    "client.cache()": f"name {CACHE_FIELDS}",
    "next(client.entries())": "key bytes references users",
}

# Each metric with its labels. A histogram is named by its count.
METRICS = {
    "packwell_cache_hits_total": "cache",
    "packwell_cache_misses_total": "cache",
    "packwell_cache_rejected_total": "cache",
    "packwell_cache_restored_total": "cache",
    "packwell_cache_rebuilt_total": "cache reason",
    "packwell_cache_entries": "cache",
    "packwell_cache_bytes": "cache",
    "packwell_cache_saved_bytes": "cache",
    "packwell_cache_saved_all_bytes": "cache",
    "packwell_cache_max_bytes": "cache",
    "packwell_cache_state": "cache state",
    "packwell_requests_total": "method route status",
    "packwell_inferences_total": "model version outcome",
    "packwell_inference_seconds_count": "model version",
    "packwell_inference_compute_seconds_total": "model version",
    "packwell_inference_queue_seconds_total": "model version",
    "packwell_queue_seconds_count": "",
    "packwell_compute_seconds_count": "",
    "packwell_queue_depth": "",
    "packwell_queue_capacity": "",
    "packwell_running": "",
    "packwell_pack_seconds_total": "",
    "packwell_compile_seconds_total": "",
    "packwell_planned_runs_total": "",
    "packwell_model_loads_total": "",
    "packwell_model_evictions_total": "",
    "packwell_model_load_wait_seconds_count": "",
    "packwell_memory_budget_bytes": "",
    "packwell_loaded_bytes": "",
    "packwell_loaded_models": "",
    "packwell_registered": "kind state",
    "packwell_build_info": "version target",
}
