/* Prints the text that ingle gives to Metal's compiler. */
#include "backend/metal/shapes.h"

#include <stdio.h>
#include <stdlib.h>

int main(void) {
    char *source = metal_source();
    int status = !source || fputs(source, stdout) < 0;
    free(source);
    return status;
}
