import pytest
from outside_compat import faults_in


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_leaves",
        "from torch.utils.data import _DatasetKind",
        "getattr(tensor, '_version')",
        "module.__dict__['_modules']",
        "vars(module).get('_modules')",
        "import torch\ntorch.cuda.device_count = lambda: 1",
        "from torch import nn\nsetattr(nn.Module, name, call)",
        "Patch('os', 'mkdir')",
    ],
)
def test_a_private_name_or_a_patch_is_found(source):
    assert len(list(faults_in(source))) == 1


def test_our_own_names_are_not():
    source = "from abreast._engine import world\nworld.speeds = getattr(x, '__name__')"
    assert list(faults_in(source)) == []
