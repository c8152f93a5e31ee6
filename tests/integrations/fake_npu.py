"""Runs a patched model on fake tensors of an NPU. Registering that type of device takes a process of its own.

Fake tensors raise if a value is read or two devices meet. The simulators' tensors are on the CPU, and would not.
"""

import torch
from torch._subclasses import FakeTensorMode

from .twins import operator_calls, patch, transformers, v4_config

from cann_ops_tilelang.integrations.transformers import report  # isort: skip


def main():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu")
    with torch.device("meta"):
        model = patch(transformers.DeepseekV4ForCausalLM(v4_config()))
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        # Without these two, `torch.tensor` would allocate on the device.
        torch._C._set_only_lift_cpu_tensors(True)
        mode.may_turn_const = lambda tensor: False
        model.to_empty(device="npu:0")
        ids = torch.zeros(2, 37, dtype=torch.int64, device="npu:0")
        print(*operator_calls(lambda: model.train()(ids, labels=ids, use_cache=False).loss.backward()))
        with torch.no_grad():
            cache = model.eval()(ids, use_cache=True).cache
            print(*operator_calls(lambda: model(ids[:, :1], cache=cache)))
    print(*report(model).left)


if __name__ == "__main__":
    main()
