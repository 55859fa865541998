from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from draftgate.gate.upstream import REPLY_SECONDS

MANIFEST = Path(__file__).parents[2] / "deploy" / "kubernetes.yaml"
DEPLOYMENT, *OTHERS = yaml.safe_load_all(MANIFEST.read_text())
KUBERNETES = "1.34"


@pytest.mark.parametrize("resource", [DEPLOYMENT, *OTHERS], ids=lambda each: each["kind"])
def test_it_fits_kubernetes_schema(resource):
    kubernetes_validate.validate(resource, KUBERNETES, strict=True)
    misspelt = resource | {"spec": resource["spec"] | {"selecter": {}}}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, KUBERNETES, strict=True)


@pytest.mark.parametrize("probe", ["startupProbe", "readinessProbe", "livenessProbe"])
def test_each_probe_waits_as_long_as_health_may_take(probe):
    (container,) = DEPLOYMENT["spec"]["template"]["spec"]["containers"]
    assert container[probe]["timeoutSeconds"] > REPLY_SECONDS
