"""Says whose job this is, as resource attributes: Slurm's account, Kubernetes' pod, and the process's user.

They are not labels, which only the user gives and by which runs are named and paired. Nothing here asks a server.
"""

from __future__ import annotations

import getpass
import os
from collections.abc import Mapping

from opentelemetry.sdk.resources import OTELResourceDetector

from .. import _semconv as names
from .commands import read_text

# A pod has one of Kubernetes' variables only if its manifest asks the downward API for it, under a name of its choice.
_VARIABLES = {
    names.SLURM_ACCOUNT: ["SLURM_JOB_ACCOUNT"],
    names.SLURM_USER: ["SLURM_JOB_USER"],
    names.SLURM_PARTITION: ["SLURM_JOB_PARTITION"],
    names.SLURM_JOB_NAME: ["SLURM_JOB_NAME"],
    names.K8S_NAMESPACE: ["K8S_NAMESPACE_NAME", "K8S_NAMESPACE", "POD_NAMESPACE", "MY_POD_NAMESPACE"],
    names.K8S_POD: ["K8S_POD_NAME", "POD_NAME", "MY_POD_NAME"],
}
_NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
_HOSTS_FILE = "/etc/hosts"
_HOST_NETWORK = "# Kubernetes-managed hosts file (host network)."  # how the kubelet begins that file for such a pod
_MOST_TEXT = 256  # as for a label, since every metric point carries them


def scheduler_attributes() -> dict[str, str]:
    """Return what the scheduler says of the job, or in its place what OTEL_RESOURCE_ATTRIBUTES does."""
    environ = os.environ
    found = _of_pod(environ) if environ.get("KUBERNETES_SERVICE_HOST") else {}  # which the kubelet always sets
    for name, variables in _VARIABLES.items():
        found[name] = next(filter(None, map(environ.get, variables)), found.get(name, ""))
    found = {name: _as_attribute(text) for name, text in found.items() if text.strip()}
    return found | names.of_scheduler(OTELResourceDetector().detect().attributes) if found else {}


def owner_attributes() -> dict[str, str]:
    """Return the process's user, who in a container may have only a number."""
    try:
        return {names.PROCESS_OWNER: _as_attribute(getpass.getuser())}
    except (KeyError, ImportError, OSError):
        return {names.PROCESS_OWNER: str(os.getuid())} if hasattr(os, "getuid") else {}


def _of_pod(environ: Mapping[str, str]) -> dict[str, str]:
    """A pod's host name is its own name, except on its node's network and in an indexed Job."""
    is_named_otherwise = "JOB_COMPLETION_INDEX" in environ or read_text(_HOSTS_FILE).startswith(_HOST_NETWORK)
    return {
        names.K8S_NAMESPACE: read_text(_NAMESPACE_FILE) or environ.get("NAMESPACE", ""),
        names.K8S_POD: "" if is_named_otherwise else environ.get("HOSTNAME", ""),
    }


def _as_attribute(text: str) -> str:
    """One byte that is not UTF-8 would make the exporter fail on everything that carries it."""
    return text.strip()[:_MOST_TEXT].encode(errors="replace").decode()
