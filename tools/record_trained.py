#!/usr/bin/env python3
"""Records transformers' float32 greedy continuations of chat prompts, for check_trained.py.

    record_trained.py REPOSITORY OUT.json PROMPT [PROMPT ...]

It needs torch and transformers. REPOSITORY names a model on Hugging Face.
"""

import json
import sys

import torch
import transformers

STEPS = 32
# An explicit system message keeps the template from inserting today's date.
SYSTEM = "You are a helpful assistant."

if len(sys.argv) < 4:
    sys.exit(__doc__)
name, out, prompts = sys.argv[1], sys.argv[2], sys.argv[3:]
torch.set_grad_enabled(False)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, experts_implementation="eager")
model.eval()

records = []
for prompt in prompts:
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    ids = tokenizer.encode(text, add_special_tokens=False)
    result = model.generate(
        torch.tensor([ids]),
        max_new_tokens=STEPS,
        do_sample=False,
        repetition_penalty=1.0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    greedy = result.sequences[0, len(ids) :].tolist()
    top = [logits[0].log_softmax(-1).topk(5) for logits in result.logits]
    assert greedy == [t.indices[0].item() for t in top]
    record = {
        "messages": messages,
        "prompt": text,
        "prompt_tokens": ids,
        "greedy_tokens": greedy,
        "greedy_text": tokenizer.decode(greedy),
        "smallest_top2_gap": round(min((t.values[0] - t.values[1]).item() for t in top), 4),
        "top5": [[[i, round(v, 5)] for i, v in zip(t.indices.tolist(), t.values.tolist(), strict=True)] for t in top],
    }
    records.append(json.dumps(record, ensure_ascii=False))

with open(out, "w", encoding="utf-8") as file:
    head = {"model": name, "dtype": "float32", "transformers": transformers.__version__}
    file.write(json.dumps(head)[:-1] + ', "prompts": [\n' + ",\n".join(records) + "\n]}\n")
