#ifdef __cplusplus
extern "C"
#endif
void helper_fill(float *values, int count, float step);
