"""Resolves the package against an index that lacks the newest releases of some of OpenTelemetry's packages.

    python .ci/lagging_index.py WHEEL

They pin each other and are published one by one, so an index or its mirror is often in that state. Run this with the
newest pip. Each package lags in turn by one, two and five releases, and then each pair of them. It fails if pip gives
up or searches for long. It takes ten minutes, so CI leaves it out.
"""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

PIP = [sys.executable, "-m", "pip"]
LOCK = Path(__file__).parents[1] / "constraints.txt"  # only to learn the packages' names without a search
MOST_ROUNDS = 500  # a healthy search takes under 150, and a lost one 200,000
RELEASES = 8  # of each package


def pip(*arguments):
    return subprocess.run([*PIP, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True).stdout


def metadata_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith("-info/METADATA"))).decode()


def stub(folder, name, version, metadata):
    """A wheel with only what pip needs to resolve it."""
    stem = f"{name}-{version}"
    with zipfile.ZipFile(wheel := folder / f"{stem}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", re.sub(r"(?m)^Version: .*", f"Version: {version}", metadata))
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    return wheel


def fetch(wheel, folder):
    """Each package's wheels, newest first."""
    pip("download", "--quiet", "--constraint", LOCK, "--dest", folder / "real", f"{wheel}[prometheus]")
    found = {path.name.split("-")[0]: path for path in (folder / "real").iterdir() if path.name != wheel.name}
    index, versions = {}, {}
    for name, path in found.items():
        if name.startswith("opentelemetry"):
            versions[name] = json.loads(pip("index", "versions", "--pre", "--json", name))["versions"][:RELEASES]
            index[name] = [folder / "real" / f"{name}-{version}-py3-none-any.whl" for version in versions[name]]
        else:  # a lost search goes through the releases of bystanders, so they need several
            release = re.match(r"[0-9]+(\.[0-9]+)*", path.name.split("-")[1])[0]
            index[name] = [stub(folder, name, f"{release}.{n}", metadata_of(path)) for n in range(RELEASES, 0, -1)]
    pins = ([f"{name}=={version}" for version in versions[name]] for name in versions)
    for row in itertools.zip_longest(*pins):
        pip("download", "--quiet", "--no-deps", "--dest", folder / "real", *filter(None, row))
    return index


def rounds_to_resolve(requirement, index, lags):
    """None if pip finds no answer in time."""
    with tempfile.TemporaryDirectory() as offered:
        for name, wheels in index.items():
            for wheel in wheels[lags.get(name, 0) :]:
                Path(offered, wheel.name).symlink_to(wheel)
        command = [*PIP, "install", "--dry-run", "--ignore-installed", "--no-index", "-f", offered, requirement]
        env = {"PIP_RESOLVER_DEBUG": "1", "PIP_CONFIG_FILE": os.devnull}
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as search:
            rounds = 0
            for line in search.stdout:
                rounds += "starting_round" in line
                if rounds > MOST_ROUNDS:
                    search.kill()
    return None if search.returncode else rounds


def main(wheel):
    with tempfile.TemporaryDirectory() as folder:
        index = fetch(wheel, Path(folder))
        family = sorted(name for name in index if name.startswith("opentelemetry"))
        states = [{}, *({name: lag} for name in family for lag in (1, 2, 5))]
        states += [{one: 1, other: 2} for one, other in itertools.permutations(family, 2)]
        most = 0
        for lags, extra in itertools.product(states, ("", "[prometheus]")):
            if not (rounds := rounds_to_resolve(f"{wheel}{extra}", index, lags)):
                sys.exit(f"pip does not resolve {wheel.name}{extra} with these releases withheld: {lags}")
            most = max(most, rounds)
    print(f"pip resolved {len(states)} indexes, with and without [prometheus], in at most {most} rounds.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
