# Makers' figures for one card. Compute is dense, in TFLOP/s. `memory_gib` is what the driver shows, which
# for some cards is less than the advertised gigabytes. `generation` is CUDA's compute capability.
a100:
  {name: A100, accelerator: cuda, generation: 8.0, memory_gib: 80, bandwidth_gb_s: 2039,
   tflops: {BF16: 312, INT8: 624}, formats: [INT8, AWQ, GPTQ],
   source: "https://www.nvidia.com/en-us/data-center/a100/"}
l40s:
  {name: L40S, accelerator: cuda, generation: 8.9, memory_gib: 45, bandwidth_gb_s: 864,
   tflops: {BF16: 362, FP8: 733, INT8: 733}, formats: [FP8, INT8, AWQ, GPTQ],
   source: "https://www.nvidia.com/en-us/data-center/l40s/"}
h100:
  {name: H100, accelerator: cuda, generation: 9.0, memory_gib: 79.6, bandwidth_gb_s: 3350,
   tflops: {BF16: 989, FP8: 1979, INT8: 1979}, formats: [FP8, INT8, AWQ, GPTQ],
   source: "https://www.nvidia.com/en-us/data-center/h100/"}
h200:
  {name: H200, accelerator: cuda, generation: 9.0, memory_gib: 140, bandwidth_gb_s: 4800,
   tflops: {BF16: 989, FP8: 1979, INT8: 1979}, formats: [FP8, INT8, AWQ, GPTQ],
   source: "https://www.nvidia.com/en-us/data-center/h200/"}
b200:
  {name: B200, accelerator: cuda, generation: 10.0, memory_gib: 179, bandwidth_gb_s: 8000,
   tflops: {BF16: 2250, FP8: 4500, NVFP4: 9000}, formats: [FP8, NVFP4, MXFP4, AWQ, GPTQ],
   source: "https://www.nvidia.com/en-us/data-center/hgx/"}
b300:
  {name: B300, accelerator: cuda, generation: 10.3, memory_gib: 268, bandwidth_gb_s: 8000,
   tflops: {BF16: 2250, FP8: 4500, NVFP4: 13500}, formats: [FP8, NVFP4, MXFP4, AWQ, GPTQ],
   source: "https://www.nvidia.com/en-us/data-center/hgx/"}
jetson-thor:
  {name: Thor, accelerator: cuda, generation: 11.0, memory_gib: 122, bandwidth_gb_s: 273,
   tflops: {BF16: 258, FP8: 517, NVFP4: 1035}, formats: [FP8, NVFP4, MXFP4, AWQ, GPTQ],
   source: "https://www.nvidia.com/en-us/autonomous-machines/embedded-systems/jetson-thor/"}
mi300x:
  {name: MI300X, accelerator: rocm, gfx: 90402, memory_gib: 192, bandwidth_gb_s: 5300,
   tflops: {BF16: 1307, FP8: 2615, INT8: 2615}, formats: [FP8, INT8, AWQ, GPTQ],
   source: "https://www.amd.com/en/products/accelerators/instinct/mi300/mi300x.html"}
mi355x:
  {name: MI355X, accelerator: rocm, gfx: 90500, memory_gib: 288, bandwidth_gb_s: 8000,
   tflops: {BF16: 2500, FP8: 5000, MXFP4: 10100}, formats: [FP8, MXFP4, INT8, AWQ, GPTQ],
   source: "https://www.amd.com/en/products/accelerators/instinct/mi350/mi355x.html"}
tpu-v5p:
  {name: TPU v5p, accelerator: tpu, memory_gib: 95, bandwidth_gb_s: 2765,
   tflops: {BF16: 459, INT8: 918}, formats: [INT8],
   source: "https://cloud.google.com/tpu/docs/v5p"}
tpu-v6e:
  {name: TPU v6e, accelerator: tpu, memory_gib: 31, bandwidth_gb_s: 1640,
   tflops: {BF16: 918, INT8: 1836}, formats: [INT8],
   source: "https://cloud.google.com/tpu/docs/v6e"}
trainium2:
  {name: Trainium2, accelerator: neuron, memory_gib: 96, bandwidth_gb_s: 2900,
   tflops: {BF16: 667, FP8: 1299}, formats: [FP8],
   source: "https://awsdocs-neuron.readthedocs-hosted.com/en/latest/about-neuron/arch/neuron-hardware/trainium2.html"}
