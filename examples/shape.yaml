# A support assistant: short conversations on top of one of three long system prompts.
sessions: 500
sessions_per_s: 0.5
burstiness: 1.5
turns: {p50: 3, p99: 12}
wait_s: {p50: 8, p99: 60}
shared_prefix: {tokens: 1200, groups: 3}
input_tokens: {p50: 60, p99: 600}
output_tokens: {p50: 150, p99: 700, max: 1024}
max_input_tokens: 8000
seed: 1
