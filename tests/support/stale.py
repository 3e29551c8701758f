"""A vLLM worker that takes an update as usual, and then computes with one tensor that is not the new one."""

import torch

from tests.support import wire


def _spoil(tensor, old):
    """Stale in a single element. If the update changed none, one is wrong in its last bit."""
    changed = (tensor != old).nonzero()
    if len(changed):
        tensor[tuple(changed[-1])] = old[tuple(changed[-1])]
    else:
        tensor.view(torch.int16 if tensor.element_size() == 2 else torch.int32)[tuple(tensor.nonzero()[-1])] ^= 1


class Worker(wire.Worker):
    planted = None
    old = old_kernels = ()

    def _tensors(self):
        """All that kernels compute with. A linear layer on a CPU may keep its weight inside a function."""
        found = {}
        for prefix, layer in self.model_runner.get_model().named_modules():
            for name, parameter in layer.named_parameters(recurse=False):
                if parameter.numel() and not any(parameter is other for other in found.values()):
                    found[f"{prefix}.{name}"] = parameter
            for name in ("lora_a_stacked", "lora_b_stacked"):
                found |= {f"{prefix}.{name}.{n}": one for n, one in enumerate(vars(layer).get(name, ()))}
        return found

    def note_old_values(self):
        self.old = {name: tensor.detach().clone() for name, tensor in self._tensors().items()}
        layers = self.model_runner.get_model().named_modules()
        # A kernel whose layer has lost its weight holds the only copy.
        packed = {name: layer for name, layer in layers if "cpu_linear" in vars(layer) and not layer.weight.numel()}
        self.old_kernels = {f"{name}.cpu_linear": (layer, layer.cpu_linear) for name, layer in packed.items()}
        experts = [layer for layer in self.model_runner.get_model().modules() if hasattr(layer, "w2_weight")]
        self.expert_kernels = {layer.quant_method: layer.quant_method.moe_kernel for layer in experts}
        return [*self.old, *self.old_kernels]

    def plant(self, name):
        self.planted = name

    @torch.inference_mode()
    def _go_stale(self):
        if self.planted in self.old_kernels:
            layer, kernel = self.old_kernels[self.planted]
            layer.cpu_linear = kernel
        elif self.planted in self.old:
            _spoil(self._tensors()[self.planted].data, self.old[self.planted])

    def _keep_expert_kernels(self):
        """vLLM's own fault: with the old kernel in place, it does not pack the new experts."""
        if self.planted == "experts left unpacked":
            for method, kernel in self.expert_kernels.items():
                method.moe_kernel = kernel

    def start_weight_update(self):
        self._keep_expert_kernels()
        super().start_weight_update()

    def reload_weights(self, *arguments, **keywords):
        self._keep_expert_kernels()
        super().reload_weights(*arguments, **keywords)
        self._go_stale()

    def finish_weight_update(self):
        super().finish_weight_update()
        self._go_stale()

    def load_model(self, *arguments, **keywords):
        super().load_model(*arguments, **keywords)
        load = getattr(self, "load_adapter_files", None)

        # vLLM does not let a worker define a method that its extension has.
        def load_and_go_stale(*arguments):
            load(*arguments)
            self._go_stale()

        self.load_adapter_files = load_and_go_stale
