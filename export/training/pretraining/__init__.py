"""Large-scale training of the included tracker weights, on clips that the GPU renders from labelled images."""
