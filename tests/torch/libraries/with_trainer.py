import task
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments(
    "output",
    use_cpu=True,
    per_device_train_batch_size=task.BATCH // task.SIZE,
    num_train_epochs=task.STEPS,
    optim="sgd",
    learning_rate=task.RATE,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    report_to="none",
)
trainer = Trainer(task.Model(), arguments, train_dataset=task.DATASET)
trainer.train()
task.report(trainer.model.parameters())
