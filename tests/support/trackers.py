"""The real trackers, kept on this machine, and readers of what they stored."""

import json
import struct
from collections import defaultdict
from types import SimpleNamespace

OFFLINE = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_CONSOLE": "off",
    "WANDB_SILENT": "true",
    "WANDB_DISABLE_GIT": "true",
    # Its system monitor asks the cloud's metadata service.
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_X_SAVE_REQUIREMENTS": "false",
}
_BLOCK, _HEADER = 32768, 7  # of LevelDB's log format, which a .wandb file has


def offline_in(folder):
    """The environment that keeps every tracker in a folder."""
    places = {f"WANDB_{kind}DIR": str(folder) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    return OFFLINE | places | {"MLFLOW_TRACKING_URI": (folder / "mlruns").as_uri()}


def in_mlflow(client, run_id):
    """Each metric's steps and values."""
    history = {name: client.get_metric_history(run_id, name) for name in client.get_run(run_id).data.metrics}
    return {name: sorted((point.step, point.value) for point in points) for name, points in history.items()}


def in_tensorboard(folder):
    """Each scalar's steps and values, from the folder's one file."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    (path,) = folder.glob("events.*")
    series = defaultdict(list)
    for event in LegacyEventFileLoader(str(path)).Load():
        for value in event.summary.value:
            series[value.tag].append((event.step, value.simple_value))
    return dict(series)


def in_wandb(folder):
    """The rows, summary, axes and files of the folder's one offline run."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    run = SimpleNamespace(rows=[], summary={}, axes={}, files=[])
    for record in map(Record.FromString, _records(path.read_bytes())):
        if record.HasField("history"):
            run.rows.append({"_step": record.history.step.num} | _values(record.history.item))
        run.files += [file.path for file in record.files.files]
        run.summary |= _values(record.summary.update)
        run.axes[record.metric.name] = record.metric.step_metric
    return run


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(data):
    at, record = _HEADER, b""
    while at + _HEADER <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + _HEADER : at + _HEADER + size], at + _HEADER + size
        if kind in (1, 4):  # whole, or the last part
            yield record
            record = b""
        if (left := -at % _BLOCK) < _HEADER:
            at += left
