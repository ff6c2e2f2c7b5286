#include "helper.h"

void helper_fill(float *values, int count, float step) {
    for (int index = 0; index < count; ++index) values[index] = step * index;
}
