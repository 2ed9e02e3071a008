/* The exponential, over an instruction set's primitives. */
#pragma once

/* 2^x for x from -100 to 0, within 2e-7 of it. Exactly 1 at 0. */
INLINE vf vf_exp2_near(vf x) {
    vf rounded = x + ROUNDER, fraction = x - (rounded - ROUNDER);
    vf power = vf_fma(fraction, vf_splat(0.00132647272f), vf_splat(0.00967151281f));
    power = vf_fma(power, fraction, vf_splat(0.0555073374f));
    power = vf_fma(power, fraction, vf_splat(0.240222421f));
    power = vf_fma(power, fraction, vf_splat(0.693146978f));
    power = vf_fma(power, fraction, vf_splat(1));
    vf whole = (vf)(((vu)rounded + 127) << 23);
    return power * whole;
}

/* The same, and 0 below -100, which keeps subnormal numbers, slow on some processors, out of later
 * products. */
INLINE vf vf_exp2(vf x) {
    vi vanishes = x < -100.0f;
    return vf_select(vanishes, vf_splat(0), vf_exp2_near(vf_select(vanishes, vf_splat(0), x)));
}
