#include "server/accounts.h"

#include "base/memory.h"

#include <sys/queue.h>

struct account {
    uint64_t id;
    int64_t under_way;
    key_usage total;
    LIST_ENTRY(account) link;
};

struct accounts {
    LIST_HEAD(, account) all;
};

accounts *accounts_new(ingle_error *error) {
    accounts *self = mem_array(1, sizeof *self);
    if (!self)
        (void)error_memory(error);
    return self;
}

void accounts_free(accounts *self) {
    for (account *each = self ? LIST_FIRST(&self->all) : NULL, *next; each; each = next) {
        next = LIST_NEXT(each, link);
        free(each);
    }
    free(self);
}

account *accounts_admit(accounts *self, const caller *who, standing *now, failure *problem) {
    (void)now;
    account *own = LIST_FIRST(&self->all);
    while (own && own->id != who->id)
        own = LIST_NEXT(own, link);
    if (!own && (own = mem_array(1, sizeof *own))) {
        own->id = who->id;
        LIST_INSERT_HEAD(&self->all, own, link);
    }
    if (own)
        own->under_way++;
    else
        (void)failure_memory(problem);
    return own;
}

void account_charge(account *self, const key_usage *usage) {
    key_usage_add(&self->total, usage);
}

void account_leave(account *self) {
    self->under_way--;
}

bool accounts_is_below_share(const accounts *self, const caller *who, uint64_t held,
                             uint64_t total) {
    uint64_t keys = 1;
    const account *each;
    LIST_FOREACH(each, &self->all, link) {
        keys += each->under_way > 0 && each->id != who->id;
    }
    return keys > 1 && held * keys < total;
}
