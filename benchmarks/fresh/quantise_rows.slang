/// Stores a row of an embedding table as bytes, with a scale and an offset that restore it.
void quantise_rows(TensorView<float> row, out float scale, out float offset, TensorView<uint8_t> codes)
{
    float low = row[0], high = row[0];
    for (uint j = 1; j < row.size(0); j++)
    {
        low = min(low, row[j]);
        high = max(high, row[j]);
    }
    scale = (high - low) / 255;
    offset = low;
    float inverse = 255 / (high - low + 1e-8);
    for (uint j = 0; j < row.size(0); j++)
        codes[j] = uint8_t(rint((row[j] - low) * inverse));
}
