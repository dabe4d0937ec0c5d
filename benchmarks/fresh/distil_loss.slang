/// The KL divergence of a student's softened classes from a teacher's, for each row of logits.
[Differentiable] float distil_loss(
    DiffTensorView<BFloat16> student, TensorView<BFloat16> teacher, uniform float temperature)
{
    uint classes = student.size(0);
    float student_top = -1e30, teacher_top = -1e30;
    for (uint j = 0; j < classes; j++)
    {
        student_top = max(student_top, detach(float(student[j])));
        teacher_top = max(teacher_top, float(teacher[j]));
    }
    float student_sum = 0, teacher_sum = 0, gap = 0;
    for (uint j = 0; j < classes; j++)
    {
        float s = (float(student[j]) - student_top) / temperature;
        float t = (float(teacher[j]) - teacher_top) / temperature;
        student_sum += exp(s);
        teacher_sum += exp(t);
        gap += exp(t) * (t - s);
    }
    return (gap / teacher_sum + log(student_sum) - log(teacher_sum)) * temperature * temperature;
}
