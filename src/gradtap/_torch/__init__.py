"""The adapter: every private PyTorch name that gradtap uses, and every difference between versions.

tests/test_contract.py checks each behaviour that is relied on here.
"""

from gradtap._torch.distributed import *
from gradtap._torch.engine import *
from gradtap._torch.internals import *
from gradtap._torch.libraries import *
from gradtap._torch.modes import *
from gradtap._torch.modules import *
from gradtap._torch.native_hooks import *
from gradtap._torch.node_calls import *
from gradtap._torch.nodes import *
from gradtap._torch.optimizers import *
from gradtap._torch.python_stack import *
from gradtap._torch.saved import *
from gradtap._torch.scaling import *
from gradtap._torch.settings import *
from gradtap._torch.tensors import *
from gradtap._torch.wrappers import *
