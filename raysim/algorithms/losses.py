"""Loss terms that several methods share."""

from torch import Tensor


def distillation(student: Tensor, teacher: Tensor, temperature: float = 1.0) -> Tensor:
    """Return T²·KL(softmax(teacher/T) ‖ softmax(student/T)) for two batches of logits, as a mean over the batch."""
    if temperature != 1:
        student = student / temperature
        teacher = teacher / temperature
    log_teacher = teacher.log_softmax(dim=1)
    divergence = (log_teacher.exp() * (log_teacher - student.log_softmax(dim=1))).sum()
    return divergence * (temperature**2 / student.shape[0])
