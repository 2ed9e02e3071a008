#include "audio/mel.h"

#include "base/memory.h"

#include <math.h>
#include <string.h>

#define PI 3.14159265358979323846

/* Each lane transforms two frames at once, as the real and the imaginary parts of one signal. */
enum { LANES = 4, FRAMES_AT_ONCE = 2 * LANES, MAX_BINS = MEL_MAX_FFT / 2 + 1 };
typedef float lanes __attribute__((vector_size(LANES * sizeof(float))));

typedef struct complex_lanes {
    lanes real, imaginary;
} complex_lanes;

typedef struct mel_band {
    int32_t first_bin, bins;
} mel_band;

struct mel_bank {
    mel_settings settings;
    float window[MEL_MAX_FFT];
    float cosines[MEL_MAX_FFT], sines[MEL_MAX_FFT]; /* of -2 pi i / fft_size */
    mel_band bands[MEL_MAX_BANDS];
    float weights[2 * MAX_BINS]; /* of each band in turn. A bin lies in two at most */
};

/* ---- Filters --------------------------------------------------------------------------------- */

/* Slaney's scale is linear up to 1 kHz, which is 15 mels. */
static double to_mels(mel_scale scale, double hertz) {
    if (scale == MEL_HTK)
        return 2595 * log10(1 + hertz / 700);
    return hertz < 1000 ? 3 * hertz / 200 : 15 + 27 * log(hertz / 1000) / log(6.4);
}

static double to_hertz(mel_scale scale, double mels) {
    if (scale == MEL_HTK)
        return 700 * (pow(10, mels / 2595) - 1);
    return mels < 15 ? 200 * mels / 3 : 1000 * exp((mels - 15) * log(6.4) / 27);
}

static double band_edge(const mel_settings *settings, int32_t index) {
    double low = to_mels(settings->scale, settings->low_hertz);
    double high = to_mels(settings->scale, settings->high_hertz);
    return to_hertz(settings->scale, low + (high - low) * index / (settings->bands + 1));
}

static void lay_triangles(mel_bank *bank) {
    const mel_settings *settings = &bank->settings;
    float *next = bank->weights;
    for (int32_t band = 0; band < settings->bands; band++) {
        double left = band_edge(settings, band), top = band_edge(settings, band + 1),
               right = band_edge(settings, band + 2);
        double height = settings->scale == MEL_SLANEY ? 2 / (right - left) : 1;
        for (int32_t bin = 0; bin <= settings->fft_size / 2; bin++) {
            double hertz = (double)bin * settings->rate / settings->fft_size;
            if (hertz <= left || hertz >= right)
                continue;
            if (!bank->bands[band].bins++)
                bank->bands[band].first_bin = bin;
            *next++ = (float)(height * (hertz < top ? (hertz - left) / (top - left)
                                                    : (right - hertz) / (right - top)));
        }
    }
}

mel_bank *mel_new(mel_settings settings, ingle_error *error) {
    if (settings.window < 2 || settings.window > settings.fft_size ||
        settings.fft_size > MEL_MAX_FFT || settings.hop < 1 || settings.bands < 1 ||
        settings.bands > MEL_MAX_BANDS ||
        !(settings.low_hertz >= 0 && settings.low_hertz + 1 <= settings.high_hertz)) {
        error_write(error, INGLE_ERROR_UNSUPPORTED,
                    "ingle computes up to %d mel bands from transforms of up to %d samples, not %d "
                    "from %d with a window of %d, between %g and %g Hz",
                    MEL_MAX_BANDS, MEL_MAX_FFT, settings.bands, settings.fft_size, settings.window,
                    settings.low_hertz, settings.high_hertz);
        return NULL;
    }
    mel_bank *bank = mem_array(1, sizeof *bank);
    if (!bank) {
        (void)error_memory(error);
        return NULL;
    }
    bank->settings = settings;
    for (int32_t i = 0; i < settings.window; i++)
        bank->window[i] = (float)(0.5 - 0.5 * cos(2 * PI * i / settings.window));
    for (int32_t i = 0; i < settings.fft_size; i++) {
        bank->cosines[i] = (float)cos(2 * PI * i / settings.fft_size);
        bank->sines[i] = (float)-sin(2 * PI * i / settings.fft_size);
    }
    lay_triangles(bank);
    return bank;
}

/* ---- Spectra --------------------------------------------------------------------------------- */

/* One pass of Stockham's transform: joins transforms of length `done`, `radix` at a time. */
static void join(const mel_bank *bank, const complex_lanes *from, complex_lanes *to, int32_t done,
                 int32_t radix) {
    int32_t size = bank->settings.fft_size, left = size / (done * radix);
    for (int32_t bin = 0; bin < done * radix; bin++) {
        const complex_lanes *parts = from + (size_t)(bin % done) * radix * left;
        complex_lanes *sums = to + (size_t)bin * left;
        memcpy(sums, parts, (size_t)left * sizeof *sums);
        for (int32_t part = 1, turn = 0; part < radix; part++) {
            turn += bin * left;
            turn -= turn >= size ? size : 0;
            float cosine = bank->cosines[turn], sine = bank->sines[turn];
            parts += left;
            for (int32_t i = 0; i < left; i++) {
                sums[i].real += parts[i].real * cosine - parts[i].imaginary * sine;
                sums[i].imaginary += parts[i].real * sine + parts[i].imaginary * cosine;
            }
        }
    }
}

/* Returns whichever of the two holds the result. */
static complex_lanes *transform(const mel_bank *bank, complex_lanes *signal, complex_lanes *spare) {
    int32_t size = bank->settings.fft_size;
    for (int32_t done = 1, radix = 2; done < size; done *= radix) {
        while (size / done % radix)
            radix++;
        join(bank, signal, spare, done, radix);
        complex_lanes *result = spare;
        spare = signal;
        signal = result;
    }
    return signal;
}

/* Parts the two frames of each lane. Their powers take the places of the real and the imaginary. */
static void take_powers(const mel_bank *bank, const complex_lanes *both, complex_lanes *powers) {
    int32_t size = bank->settings.fft_size;
    for (int32_t bin = 0; bin <= size / 2; bin++) {
        complex_lanes own = both[bin], mirror = both[bin ? size - bin : 0];
        lanes a = own.real + mirror.real, b = own.imaginary - mirror.imaginary;
        lanes c = own.real - mirror.real, d = own.imaginary + mirror.imaginary;
        powers[bin] = (complex_lanes){(a * a + b * b) * 0.25f, (c * c + d * d) * 0.25f};
        for (int lane = 0; bank->settings.sums_magnitudes && lane < LANES; lane++) {
            powers[bin].real[lane] = sqrtf(powers[bin].real[lane]);
            powers[bin].imaginary[lane] = sqrtf(powers[bin].imaginary[lane]);
        }
    }
}

static void some_frames(const mel_bank *bank, const float *samples, size_t frames,
                        float *energies) {
    const mel_settings *settings = &bank->settings;
    complex_lanes first[MEL_MAX_FFT], second[MEL_MAX_FFT];
    memset(first, 0, (size_t)settings->fft_size * sizeof *first);
    for (size_t frame = 0; frame < frames; frame++, samples += settings->hop)
        for (int32_t i = 0; i < settings->window; i++)
            ((float *)&first[i])[frame] = samples[i] * bank->window[i];
    complex_lanes *spectra = transform(bank, first, second);
    complex_lanes *powers = spectra == first ? second : first;
    take_powers(bank, spectra, powers);
    const float *weight = bank->weights;
    for (int32_t band = 0; band < settings->bands; band++) {
        complex_lanes sum = {{0}};
        const complex_lanes *power = powers + bank->bands[band].first_bin;
        for (int32_t i = 0; i < bank->bands[band].bins; i++, weight++) {
            sum.real += power[i].real * *weight;
            sum.imaginary += power[i].imaginary * *weight;
        }
        for (size_t frame = 0; frame < frames; frame++)
            energies[frame * (size_t)settings->bands + (size_t)band] = ((float *)&sum)[frame];
    }
}

static bool is_silent(const float *samples, size_t count) {
    while (count && samples[count - 1] == 0)
        count--;
    return !count;
}

void mel_frames(const mel_bank *bank, const float *samples, size_t frames, float *energies) {
    size_t hop = (size_t)bank->settings.hop, bands = (size_t)bank->settings.bands;
    for (size_t at = 0; at < frames; at += FRAMES_AT_ONCE) {
        size_t count = MIN(frames - at, FRAMES_AT_ONCE);
        if (is_silent(samples + at * hop, (count - 1) * hop + (size_t)bank->settings.window))
            memset(energies + at * bands, 0, count * bands * sizeof *energies);
        else
            some_frames(bank, samples + at * hop, count, energies + at * bands);
    }
}

/* ---- Whisper's features ---------------------------------------------------------------------- */

float mel_peak(const float *energies, size_t count, float peak) {
    for (size_t i = 0; i < count; i++)
        peak = MAX(peak, energies[i]);
    return peak;
}

void mel_whisper_scale(float *energies, size_t count, float peak) {
    float least = MAX(peak * 1e-8f, 1e-10f), scale = (float)(0.25 / log(10));
    float lowest = logf(least) * scale + 1;
    for (size_t i = 0; i < count; i++)
        energies[i] = energies[i] > least ? logf(energies[i]) * scale + 1 : lowest;
}

bool mel_whisper_features(const mel_bank *bank, const float *samples, size_t count, float *features,
                          ingle_error *error) {
    size_t half = (size_t)bank->settings.window / 2, frames = count / (size_t)bank->settings.hop;
    float *padded = mem_array(count + 2 * half, sizeof *padded);
    if (!padded)
        return error_memory(error);
    memcpy(padded + half, samples, count * sizeof *samples);
    for (size_t i = 1; i <= half && i < count; i++) {
        padded[half - i] = samples[i];
        padded[half + count - 1 + i] = samples[count - 1 - i];
    }
    mel_frames(bank, padded, frames, features);
    free(padded);
    size_t values = frames * (size_t)bank->settings.bands;
    mel_whisper_scale(features, values, mel_peak(features, values, 0));
    return true;
}
