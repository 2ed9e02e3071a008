#include "server/quota.h"

#include "base/memory.h"

#include <inttypes.h>

void spending_add_second(spending *self, int64_t second, int64_t requests, int64_t tokens) {
    if (second > self->now.second - QUOTA_MINUTE && second <= self->now.second) {
        self->requests[self->now.second - second] += requests;
        self->tokens[self->now.second - second] += tokens;
    }
}

void spending_add_day(spending *self, int64_t day, int64_t tokens) {
    self->day_tokens += day == self->now.day ? tokens : 0;
    self->month_tokens += day >= self->now.month && day <= self->now.day ? tokens : 0;
}

/* One limit. If it has been reached, `wait_seconds` pass until any of it is back. */
typedef struct verdict {
    allowance left;
    int64_t wait_seconds;
} verdict;

static verdict judge_minute(int64_t limit, const int64_t *by_age) {
    verdict result = {{limit, limit}};
    for (int age = 0; limit && age < QUOTA_MINUTE; age++) {
        if (by_age[age] && !result.left.reset_seconds)
            result.left.reset_seconds = QUOTA_MINUTE - age;
        result.left.remaining = MAX(result.left.remaining - by_age[age], 0);
        if (!result.left.remaining && !result.wait_seconds)
            result.wait_seconds = QUOTA_MINUTE - age;
    }
    return result;
}

static verdict judge_period(int64_t limit, int64_t used, int64_t seconds_left) {
    return (verdict){{limit, MAX(limit - used, 0), seconds_left},
                     limit && used >= limit ? seconds_left : 0};
}

static bool is_nearer(const verdict *one, const verdict *other) {
    if (!one->left.limit || !other->left.limit)
        return !other->left.limit;
    return one->left.remaining < other->left.remaining || one->wait_seconds > other->wait_seconds;
}

bool quota_check(const caller *who, const spending *used, standing *left, failure *problem) {
    static const char *const units[] = {"requests a minute", "tokens a minute", "tokens a day",
                                        "tokens a month", "requests at once"};
    const int64_t *most = who->limits.most;
    const key_calendar *now = &used->now;
    verdict verdicts[LIMIT_COUNT] = {
        judge_minute(most[LIMIT_REQUESTS_PER_MINUTE], used->requests),
        judge_minute(most[LIMIT_TOKENS_PER_MINUTE], used->tokens),
        judge_period(most[LIMIT_TOKENS_PER_DAY], used->day_tokens,
                     (now->day + 1) * KEYS_DAY_SECONDS - now->second),
        judge_period(most[LIMIT_TOKENS_PER_MONTH], used->month_tokens,
                     now->next_month * KEYS_DAY_SECONDS - now->second),
        judge_period(most[LIMIT_MAX_CONCURRENT], used->under_way, 1),
    };
    int nearest = LIMIT_TOKENS_PER_MINUTE, longest = 0;
    for (int i = LIMIT_TOKENS_PER_DAY; i <= LIMIT_TOKENS_PER_MONTH; i++)
        nearest = is_nearer(&verdicts[i], &verdicts[nearest]) ? i : nearest;
    for (int i = 1; i < LIMIT_COUNT; i++)
        longest = verdicts[i].wait_seconds > verdicts[longest].wait_seconds ? i : longest;
    *left = (standing){verdicts[LIMIT_REQUESTS_PER_MINUTE].left, verdicts[nearest].left,
                       verdicts[longest].wait_seconds};
    if (!left->retry_seconds) {
        left->requests.remaining--;
        left->requests.reset_seconds = QUOTA_MINUTE;
        return true;
    }
    if (longest == LIMIT_TOKENS_PER_DAY || longest == LIMIT_TOKENS_PER_MONTH)
        return failure_set(problem, 429, "insufficient_quota",
                           "the key '%s' has used its quota of %" PRId64 " %s; it is renewed at %s",
                           who->name, most[longest], units[longest],
                           keys_format_time(now->second + left->retry_seconds).text);
    return failure_set(problem, 429, "rate_limit_exceeded",
                       "the key '%s' is at its limit of %" PRId64 " %s; try again in %" PRId64 "s",
                       who->name, most[longest], units[longest], left->retry_seconds);
}
