"""The published editors, written plainly: one fact at a time, through the whole model.

It uses no lmc_interp. Prompts are (template, subject) pairs, and `layer_of` gives a layer's block,
its MLP's second projection, and a view of that projection's weight as [hidden, d_model].
"""

import torch
import torch.nn.functional as F


class PlainEditor:
    def __init__(self, model, tokenizer, layer_of, prefixes, covariances):
        self.model, self.tokenizer, self.layer_of = model, tokenizer, layer_of
        self.prefixes, self.covariances = ["", *prefixes], covariances
        model.requires_grad_(False)

    def batch(self, templates, subject, continuation=()):
        """Tokens padded on the right, each prompt's last position, and its subject's."""
        encode = lambda text: self.tokenizer(text).input_ids  # noqa: E731
        rows = [encode(template.replace("{}", subject)) for template in templates]
        keyed = [len(encode(template.partition("{}")[0] + subject)) - 1 for template in templates]
        last = [len(row) - 1 for row in rows]
        rows = [torch.tensor([*row, *continuation]) for row in rows]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return tokens, torch.tensor(last), torch.tensor(keyed)

    @torch.no_grad()
    def read(self, fact, layer, module):
        """At the subject's last token in each context: the keys, and a module's output."""
        tokens, _, keyed = self.batch([p + fact.relation for p in self.prefixes], fact.head)
        seen = {}
        with (
            self.layer_of(layer)[1].register_forward_hook(lambda _, x, y: seen.update(key=x[0])),
            module.register_forward_hook(lambda _, x, y: seen.update(output=y)),
        ):
            self.model(tokens)
        return seen["key"][range(len(tokens)), keyed], seen["output"][range(len(tokens)), keyed]

    def value(self, fact, new, module, start, clamp):
        """What to add to a module's output, which is `start` without it."""
        answer = self.tokenizer(f" {new}", add_special_tokens=False).input_ids
        templates = [p + fact.relation for p in self.prefixes] + ["{} is a"]
        tokens, last, keyed = self.batch(templates, fact.head, answer[:-1])
        rows, delta = torch.arange(len(tokens)), torch.zeros_like(start, requires_grad=True)
        optimizer, essence = torch.optim.Adam([delta], lr=0.5), None
        add = lambda _, x, y: y.index_put((rows, keyed), delta, accumulate=True)  # noqa: E731
        for step in range(20):
            with module.register_forward_hook(add):
                chances = self.model(tokens).logits.log_softmax(dim=2)
            positions = last[:-1, None] + torch.arange(len(answer))
            now = chances[-1, keyed[-1]]
            essence = now.detach() if essence is None else essence
            loss = -chances[rows[:-1, None], positions, torch.tensor(answer)].mean()
            loss = loss + 0.0625 * F.kl_div(essence, now, log_target=True, reduction="sum")
            loss = loss + 0.5 * delta.norm() / start.norm() ** 2
            if loss < 0.05 or step == 19:
                break
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            delta.data *= min(1, clamp * start.norm() / delta.data.norm())
        return delta.detach()

    def rome(self, fact, new, layer):
        _, projection, weight = self.layer_of(layer)
        keys, outputs = self.read(fact, layer, projection)
        value, key = self.value(fact, new, projection, outputs[0], clamp=4), keys.mean(dim=0)
        turned = torch.linalg.solve(self.covariances[layer], key.double()).to(key)
        weight += torch.outer(turned / (turned @ key), value)

    def spread(self, facts, tails, layers, solve):
        block = self.layer_of(layers[-1])[0]
        targets = []
        for fact, new in zip(facts, tails, strict=True):
            start = self.read(fact, layers[-1], block)[1][0]
            targets.append(start + self.value(fact, new, block, start, clamp=0.75))
        for done, layer in enumerate(layers):
            readings = [self.read(fact, layer, block) for fact in facts]
            keys = torch.stack([(own[0] + own[1:].mean(dim=0)) / 2 for own, _ in readings])
            missing = torch.stack(targets) - torch.stack([outputs[0] for _, outputs in readings])
            turned = solve(self.covariances[layer], keys.double().T).to(missing)
            self.layer_of(layer)[2].add_(turned @ missing / (len(layers) - done))

    def memit(self, facts, tails, layers, weight):
        self.spread(facts, tails, layers, lambda c, k: torch.linalg.solve(weight * c + k @ k.T, k))

    def alphaedit(self, facts, tails, layers):
        def solve(covariance, keys):
            directions, sizes, _ = torch.linalg.svd(covariance)
            onto = directions[:, sizes < 0.02] @ directions[:, sizes < 0.02].T
            return torch.linalg.solve(onto @ keys @ keys.T + 10 * torch.eye(len(onto)), onto @ keys)

        self.spread(facts, tails, layers, solve)

    def finetune(self, facts, tails, layer):
        weight = self.layer_of(layer)[1].weight.requires_grad_()
        start, optimizer = weight.detach().clone(), torch.optim.Adam([weight], lr=5e-4)
        for _ in range(25):
            optimizer.zero_grad()
            for fact, new in zip(facts, tails, strict=True):
                answer = self.tokenizer(f" {new}", add_special_tokens=False).input_ids
                tokens, [last], _ = self.batch([fact.relation], fact.head, answer[:-1])
                loss = F.cross_entropy(self.model(tokens).logits[0, last:], torch.tensor(answer))
                (loss / len(facts)).backward()
            optimizer.step()
            weight.data.clamp_(start - 5e-4, start + 5e-4)
