def penalty(features):
    return (features - 1).square().mean()
