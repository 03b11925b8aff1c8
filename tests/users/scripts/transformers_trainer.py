"""A Hugging Face Trainer on a tiny GPT-2 with dropout, which resumes from its last checkpoint."""

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint


def main(output_directory, seed, log_step):
    class LogSteps(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            log_step(state.global_step + 1)

    transformers.set_seed(seed)
    config = transformers.GPT2Config(
        vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    dataset = [{"input_ids": row, "labels": row} for row in torch.randint(16, (12, 8))]
    arguments = transformers.TrainingArguments(
        output_directory,
        max_steps=8,
        save_steps=2,
        logging_steps=1,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        seed=seed,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=[LogSteps])
    trainer.train(resume_from_checkpoint=get_last_checkpoint(output_directory))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return {"weights": str(model.lm_head.weight[0].tolist()), "best": min(losses)}
