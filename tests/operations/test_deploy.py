"""The files in deploy/, as far as they can be tried without systemd or Kubernetes."""

import configparser
import ipaddress
import json
import re
import shlex
import signal
import tomllib

import yaml

from firecell._cli.main import _parser
from firecell._config import load_config
from support import REPOSITORY
from support.docs import simple_commands
from support.restart import Site

DEPLOY = REPOSITORY / "deploy"


def test_the_units_command_keeps_a_running_cell_through_a_restart(backend, tmp_path):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string((DEPLOY / "firecell.service").read_text().replace("\\\n", ""))
    _, command, *arguments = shlex.split(unit["Service"]["ExecStart"])
    # Only the gateway gets the signal, here as there.
    assert (command, unit["Service"]["KillMode"]) == ("serve", "process")
    # An ordinary user has no cgroups.
    (config := tmp_path / "soft.toml").write_text(
        (DEPLOY / "firecell.toml").read_text().replace("require_hard = true", "")
    )
    arguments += [f"--backend={backend}", f"--data-dir={tmp_path / 'data'}", f"--config={config}"]
    with Site(tmp_path, backend) as site:
        site.start(*arguments, on_stop=None)
        box = site.create()
        cell = site.begin(box, "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\nprint('ended')")
        site.stop(signal.SIGTERM)
        site.start(*arguments)
        site.write(box, "go")
        assert site.outcome(box, cell)["stdout"] == "begun\nended\n"
        site.ask("DELETE", f"sandboxes/{box}")


def test_the_manifests_gateway_gets_a_command_and_a_configuration_that_it_takes(tmp_path):
    by_kind = {one["kind"]: one for one in yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())}
    gateways, _ = by_kind["RayCluster"]["spec"]["workerGroupSpecs"]
    (container,) = gateways["template"]["spec"]["containers"]
    *_, (program, *words) = simple_commands(*container["args"])
    arguments = _parser().parse_args(words)
    assert (program, arguments.command, bool(arguments.cluster)) == ("firecell", "serve", True)
    assert [arguments.port] == [one["containerPort"] for one in container["ports"]]
    assert [str(arguments.config.parent)] == [one["mountPath"] for one in container["volumeMounts"]]
    (config := tmp_path / "firecell.toml").write_text(by_kind["ConfigMap"]["data"][arguments.config.name])
    in_the_secret = re.findall(r"--from-literal (\w+)=", (REPOSITORY / "docs/operations/deploy.md").read_text())
    assert in_the_secret == ["FIRECELL_TOKEN", *load_config(config).cluster.variables()]
    assert f"ray[default]=={by_kind['RayCluster']['spec']['rayVersion']}" in (DEPLOY / "Containerfile").read_text()


def test_the_manifest_opens_the_metadata_address_only_for_dns():
    def covers(cidrs):
        return any(ipaddress.ip_address("169.254.169.254") in ipaddress.ip_network(cidr) for cidr in cidrs)

    documents = yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())
    opened = [
        rule.get("ports")
        for document in documents
        for rule in document.get("spec", {}).get("egress", [])
        for block in (peer["ipBlock"] for peer in rule["to"] if "ipBlock" in peer)
        if covers([block["cidr"]]) and not covers(block.get("except", []))
    ]
    assert opened == [[{"port": 53, "protocol": "UDP"}, {"port": 53, "protocol": "TCP"}]]


def test_the_container_has_all_that_the_wheel_is_built_from():
    recipe = (DEPLOY / "Containerfile").read_text()
    copied = {source for line in re.findall("^COPY (.*)", recipe, re.MULTILINE) for source in line.split()[:-1]}
    settings = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    project, packages = settings["project"], settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    folders = [package.partition("/")[0] for package in packages]
    assert copied == {"pyproject.toml", project["readme"], *project["license-files"], *folders}
    assert set(re.search(r"/src\[(.*?)]", recipe)[1].split(",")) <= project["optional-dependencies"].keys()
    assert _parser().parse_args(json.loads(recipe.rpartition("CMD")[2])[1:]).command == "serve"
