"""A callback that shows what a chat model answers at each evaluation. docs/finetuning.md has the command."""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

log = logging.getLogger("balanced")  # it writes to the console and to the run's train.log


class GenerateText:
    """Logs the answer to each of `prompts`, and adds it to generations.jsonl in the run's folder."""

    def __init__(self, tokenizer: Any, prompts: Sequence[str], max_new_tokens: int = 64) -> None:
        self.tokenizer, self.prompts, self.max_new_tokens = tokenizer, prompts, max_new_tokens

    def on_evaluation(self, run: Any, metrics: Mapping[str, float]) -> None:
        if not run.is_main:
            return
        model = run.model
        model.eval()
        try:
            answers = [self._answer(model, prompt) for prompt in self.prompts]
        finally:
            model.train()
        with (run.folder / "generations.jsonl").open("a", encoding="utf-8") as file:
            for prompt, answer in zip(self.prompts, answers, strict=True):
                log.info("Step %d: %r -> %r", run.step, prompt, answer)
                print(json.dumps({"step": run.step, "prompt": prompt, "answer": answer}, ensure_ascii=False), file=file)

    @torch.no_grad()
    def _answer(self, model: Any, prompt: str) -> str:
        chat = [{"role": "user", "content": str(prompt)}]
        inputs = self.tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        ).to(model.device)
        tokens = model.generate(
            input_ids=inputs["input_ids"],
            attention_mask=inputs["attention_mask"],
            max_new_tokens=self.max_new_tokens,
            do_sample=False,
            pad_token_id=self.tokenizer.pad_token_id,
        )
        return str(self.tokenizer.decode(tokens[0, inputs["input_ids"].size(1) :], skip_special_tokens=True)).strip()
