// A frozen weight, as `Panels` in linear.py lays it out.
enum storage { FLOAT32, BFLOAT16, INT8 };

struct matrix {
    const char *panels;
    const float *scales, *bias;  // one for each output, padded to whole panels; either may be NULL
    long inputs, outputs, storage;
};

// With `add`, the product is added to what `out` holds.
void linear(const struct matrix *weight, const float *x, float *out, long rows, long add, long threads);
